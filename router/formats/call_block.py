"""Reads the calls that follow one opener, and decides what becomes of one that cannot be read.

Invariant: a call's pieces join to the start of a JSON object, whose last brace is given out only
when all of the call has been read. So no client can take a broken call for a finished one.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from paceline.router.formats.call_syntax import CallPiece, CallReader, CallWriter
from paceline.router.formats.cursor import Cursor, CutShort, Reading, Unreadable

_AFTER_A_CALL = re.compile(r"[\s,;\]}]")


class CallBlock(CallWriter):
    """A block with a `vet` is doubtful: it holds calls only if that accepts the first one's name.

    A call is given out from its first value on. If it breaks before that, all of it is text.
    """

    def __init__(
        self, reader: CallReader, text: Cursor, vet: Callable[[str], bool] | None = None
    ) -> None:
        self.text, self._reader, self._vet = text, reader, vet
        self.has_call = self.has_fault = self.ended = False
        self._output: list[CallPiece | str] = []
        self._name, self._is_sent = "", False  # of the call that is being read
        self._placed = 0  # atoms that have become calls or text
        self._reading = self._read()

    def push(self, atoms: Iterable[str]) -> None:
        self.text.atoms.extend(atoms)
        try:
            next(self._reading)
        except StopIteration:
            self.ended = True

    def end(self, *, whole: bool) -> None:
        self.text.end(whole=whole)
        self.push(())

    def take(self) -> list[CallPiece | str]:
        """What has been made out since last time: pieces of calls, and text that is none."""
        output, self._output = self._output, []
        return output

    @property
    def doubtful(self) -> bool:
        return self._vet is not None

    def begin(self, name: str) -> None:
        if self._vet and not self._vet(name):
            raise Unreadable
        self._name, self.has_call = name, True

    def write(self, arguments: str) -> None:
        self._output.append(CallPiece("" if self._is_sent else self._name, arguments))
        self._is_sent, self._vet = True, None

    def finish(self, arguments: str) -> None:
        self.write(arguments)
        self._output.append(CallPiece(is_last=True))
        self._name, self._is_sent, self._placed = "", False, self.text.position

    def _read(self) -> Reading[None]:
        try:
            while (yield from self._read_call()):
                pass
        except CutShort:
            self.text.position = len(self.text.atoms)
            if self._name and not self._is_sent:
                self.write("{")
            if self._is_sent:
                self.has_fault = True
            else:
                self._place_text()

    def _read_call(self) -> Reading[bool]:
        """Whether another may follow."""
        text = self.text
        with text.looking_ahead():
            yield from text.spaces()
            start = text.position
        try:
            yield from self._reader.read(text, self)
        except Unreadable:
            self._give_up()
            if self.doubtful:
                return False
            yield from self._pass_text(start)
        else:
            with suppress(CutShort):
                yield from text.run(_AFTER_A_CALL)
            self._placed = text.position
        is_over = (yield from text.take(text.closer)) or (yield from text.peek()) in (
            "",
            text.opener,
        )
        return not is_over

    def _give_up(self) -> None:
        if self._is_sent:
            self._placed = self.text.position
        self._name, self._is_sent, self.has_fault = "", False, True
        self.text.in_string = False
        self._place_text()

    def _pass_text(self, failed_at: int) -> Reading[None]:
        """Up to where the block ends, or another call starts than the one that failed."""
        text = self.text
        while (yield from text.peek()) not in ("", text.opener, text.closer):
            with text.looking_ahead():
                if text.position > failed_at and (yield from text.take(self._reader.start)):
                    return
            text.position += 1
            self._place_text()

    def _place_text(self) -> None:
        if written := self.text.since(self._placed):
            self._output.append(written)
        self._placed = self.text.position
