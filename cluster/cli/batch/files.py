"""A batch's two files. The output is its own record of how far a run has come."""

import fcntl
import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from paceline.cluster.cli.batch.lines import ID_PREFIX, Line, parts_of
from paceline.cluster.cli.batch.repeatability import batch_date_in, day_written
from paceline.cluster.cli.text_input import BadInput, FileLine, numbered_lines


class Input:
    """A file of JSON lines, which can be read more than once even if it came from a pipe."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self.name = file, name
        self.day_written = day_written(file.fileno())

    def lines(self) -> Iterator[FileLine]:
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            yield from numbered_lines(reader, self.name)

    def count_lines(self) -> int:
        """Refuses a file of which no line could be used."""
        count, first, last = 0, "", ""
        for line in self.lines():
            count, first, last = count + 1, first or line.text, line.text
        if not count:
            raise BadInput(f"{self.name} holds no requests")
        if first.startswith("[") and last.endswith("]"):
            raise BadInput(
                f"{self.name} is a JSON array; put each object on a line, as jq -c .[] does"
            )
        return count


@contextmanager
def opened_input(path: Path) -> Iterator[Input]:
    with ExitStack() as stack:
        try:
            file: BinaryIO = stack.enter_context(path.open("rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.flush()
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from None
        yield Input(file, str(path))


class OtherSettings(BadInput):
    """An output was begun under another `fingerprint` than this run's."""

    def __init__(self, path: Path, fingerprint: str) -> None:
        super().__init__(_cannot_continue(path, "it was made with another model or other settings"))
        self.fingerprint = fingerprint


class Output:
    """The file of results, which a run continues from its last whole line."""

    def __init__(self, file: io.FileIO, path: Path) -> None:
        self._file, self._path = file, path
        self.lines = self.errors = 0
        self.keeps_lines = path.is_file()  # unlike a pipe
        self._named_date, self._last_written = "", day_written(file.fileno())

    @property
    def date(self) -> str | None:
        """Returns the batch's date, or if no line names it the day of the last write."""
        return (self._named_date or self._last_written) if self.lines else None

    def skip_finished(self, lines: Iterator[Line]) -> Line | None:
        """Takes from `lines` those that it holds, and returns the next. A torn line is dropped."""
        end = 0
        for written in self._written():
            line, whole = next(lines, None), written.endswith(b"\n")
            if line and not whole and line.opening.startswith(written[: len(line.opening)]):
                self._file.truncate(end)
                return line
            result = _parsed(written)
            if not (line and written.startswith(line.opening) and result):
                raise self._refusal(written, line)
            self._named_date = self._named_date or batch_date_in(line, result)
            end += len(written)
            self._count(written)
        return next(lines, None)

    def append(self, written: bytes) -> None:
        rest = memoryview(written)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise BadInput(f"cannot write {self._path}: {error.strerror}") from None
        self._count(written)

    def _written(self) -> Iterator[bytes]:
        if self.keeps_lines:
            with self._path.open("rb") as file:
                yield from file

    def _count(self, written: bytes) -> None:
        self.lines += 1
        if not written.rstrip().endswith(b'"error":null}'):
            self.errors += 1

    def _refusal(self, written: bytes, line: Line | None) -> BadInput:
        where, result = f"its line {self.lines + 1}", _parsed(written)
        if not (result and written.startswith(Line(ID_PREFIX).opening[:-1])):
            return BadInput(
                _cannot_continue(self._path, f"{where} is not as run-batch writes them")
            )
        theirs = parts_of(str(result["id"])).fingerprint
        if line and theirs != parts_of(line.id).fingerprint:
            return OtherSettings(self._path, theirs)
        return BadInput(_cannot_continue(self._path, f"{where} answers another input"))


@contextmanager
def opened_output(path: Path) -> Iterator[Output]:
    try:
        file = io.FileIO(path, "a")
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
    with file:
        try:
            if path.is_file():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"another run is writing {path}") from None
        yield Output(file, path)


def _cannot_continue(path: Path, cause: str) -> str:
    return f"{path} cannot be continued, as {cause}; remove it, or name another output"


def _parsed(written: bytes) -> Any:
    try:
        return json.loads(written)
    except ValueError:
        return None
