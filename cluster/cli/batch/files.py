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
from typing import BinaryIO

from paceline.cluster.cli.batch.lines import ID_PREFIX, Line
from paceline.cluster.cli.text_input import BadInput, filled_lines


class Input:
    """Can be read more than once."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name

    def lines(self) -> Iterator[str]:
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            yield from filled_lines(reader, self._name)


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


class Output:
    def __init__(self, file: io.FileIO, path: Path) -> None:
        self._file, self._path = file, path
        self.lines = self.errors = 0

    def skip_finished(self, lines: Iterator[Line]) -> Line | None:
        """Takes from `lines` those that it holds, and returns the next. A torn line is dropped."""
        end = 0
        for written in self._written():
            line, whole = next(lines, None), written.endswith(b"\n")
            if line and not whole and line.opening.startswith(written[: len(line.opening)]):
                self._file.truncate(end)
                return line
            if not (line and written.startswith(line.opening) and _is_json(written)):
                raise BadInput(
                    f"{self._path} cannot be continued, as {self._difference(written, line)}; "
                    "remove it, or name another output"
                )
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
        if self._path.is_file():  # a pipe keeps nothing
            with self._path.open("rb") as file:
                yield from file

    def _count(self, written: bytes) -> None:
        self.lines += 1
        self.errors += not written.rstrip().endswith(b'"error":null}')

    def _difference(self, written: bytes, line: Line | None) -> str:
        where = f"its line {self.lines + 1}"
        if not written.startswith(Line(ID_PREFIX).opening[:-1]) or not _is_json(written):
            return f"{where} is not as run-batch writes them"
        if line and not written.startswith(line.opening.rpartition(b"_")[0]):
            return "it was made with another model, settings or release"
        return f"{where} answers another input"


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


def _is_json(written: bytes) -> bool:
    try:
        json.loads(written)
    except ValueError:
        return False
    return True
