"""Reads a reply's calls into events, and decides what becomes of one that is broken.

Invariant: a call's pieces join to the start of a JSON object, whose last brace is given out only
when all of the call has been read. So no client can take a broken call for a finished one.
"""

import hashlib
import re
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from paceline.router.frontend.formats.call_syntax import (
    CallReader,
    CallWriter,
    Cursor,
    CutShort,
    Reading,
    Unreadable,
)
from paceline.router.frontend.formats.chat_format import Call, Reasoning, ReplyReader, Text
from paceline.router.frontend.formats.tool_set import ToolSet
from paceline.router.request import Request

_HIGH = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
_ESCAPE = re.compile(
    rf"{_HIGH}\\u[dD][c-fC-F][0-9a-fA-F]{{2}}"
    rf"|(?P<undecided>(?:{_HIGH})?(?:\\(?:u[0-9a-fA-F]{{0,3}})?)?\Z)"
    r"|(?P<half>\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
    r"|\\.",
    re.DOTALL,
)
_AFTER_A_CALL = re.compile(r"[\s,;\]}]")


@dataclass(slots=True)
class _CallPiece:
    """A part of a call, as it was read."""

    name: str = ""  # a new call starts
    arguments: str = ""  # more of its JSON
    is_last: bool = False  # it has been read whole


class _Drafts(NamedTuple):
    """The calls with which the thinking so far ends."""

    output: list[_CallPiece | str]
    written: list[str]
    tokens_before: int  # of reasoning


class CallBlock(CallWriter):
    """Reads the calls that follow one opener.

    A call is given out from its first value on. If it breaks before that, all of it is text. A
    block with a `vet` is *doubtful*: it holds calls only if that accepts the first one's name.
    """

    def __init__(
        self, reader: CallReader, text: Cursor, vet: Callable[[str], bool] | None = None
    ) -> None:
        self.text, self._reader, self._vet = text, reader, vet
        self.has_call = self.has_fault = self.ended = False
        self._output: list[_CallPiece | str] = []
        self._name, self._is_sent = "", False  # of the call that is being read
        self._placed = 0  # atoms that have become calls or text
        self._reading = self._read()

    def push(self, atoms: Iterable[str]) -> None:
        self.text.extend(atoms)
        try:
            next(self._reading)
        except StopIteration:
            self.ended = True

    def end(self, *, whole: bool) -> None:
        self.text.end(whole=whole)
        self.push(())

    def take(self) -> list[_CallPiece | str]:
        """Returns what has been read since last time: pieces of calls, and text that is none."""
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
        self._output.append(_CallPiece("" if self._is_sent else self._name, arguments))
        self._is_sent, self._vet = True, None

    def finish(self, arguments: str) -> None:
        self.write(arguments)
        self._output.append(_CallPiece(is_last=True))
        self._name, self._is_sent, self._placed = "", False, self.text.position

    def _read(self) -> Reading[None]:
        try:
            while (yield from self._read_call()):
                pass
        except CutShort:
            self.text.skip_rest()
            if self._name and not self._is_sent:
                self.write("{")
            if self._is_sent:
                self.has_fault = True
            else:
                self._place_text()

    def _read_call(self) -> Reading[bool]:
        """Returns whether another call may follow."""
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
        if (yield from text.take(text.closer)):
            return False
        return (yield from text.peek()) not in ("", text.opener)

    def _give_up(self) -> None:
        if self._is_sent:
            self._placed = self.text.position
        self._name, self._is_sent, self.has_fault = "", False, True
        self.text.leave_string()
        self._place_text()

    def _pass_text(self, failed_at: int) -> Reading[None]:
        """Passes text until the block ends, or another call starts than the one that failed."""
        text = self.text
        while (yield from text.peek()) not in ("", text.opener, text.closer):
            with text.looking_ahead():
                if text.position > failed_at and (yield from text.take(self._reader.start)):
                    return
            text.skip()
            self._place_text()

    def _place_text(self) -> None:
        if written := self.text.since(self._placed):
            self._output.append(written)
        self._placed = self.text.position


class CallingReader(ReplyReader):
    """Gives calls their indices and ids. `call_id` is for a family with ids of its own.

    Calls inside the thinking are *drafts*, and are held back. They count only if the model neither
    reasons on after them nor makes another call. Otherwise they are reasoning.
    """

    def __init__(
        self,
        request: Request,
        tools: ToolSet | None,
        call_id: Callable[[str, int], str] | None = None,
    ) -> None:
        super().__init__()
        self._request, self._tools, self._call_id = request, tools, call_id or self._hashed_id
        self._arguments = WholeCharacters()
        self._is_open = False  # the last call has yet to be read whole
        self._drafts: _Drafts | None = None

    def _add_output(self, output: Iterable[_CallPiece | str]) -> None:
        """Turns what a `CallBlock` has read into events."""
        for piece in output:
            if isinstance(piece, str):
                self._end_arguments()
                self._events.append(Text(piece))
                continue
            if piece.name:
                self._drop_drafts()
                self._end_arguments()
                self._add_event(
                    Call("", self.calls, piece.name, self._call_id(piece.name, self.calls))
                )
                self.calls += 1
                self._is_open = True
            self._add_arguments(self._arguments.push(piece.arguments))
            self._is_open = self._is_open and not piece.is_last

    def _end_arguments(self) -> None:
        self._add_arguments(self._arguments.flush())
        self.left_call_open |= self._is_open and self._is_shown(self.calls - 1)
        self._is_open = False

    def _hold_draft(self, block: CallBlock, written: str, tokens_before: int) -> None:
        """Takes a block from the thinking, once it has ended."""
        if self._drafts is None:
            self._drafts = _Drafts([], [], tokens_before)
        self._drafts.output.extend(block.take())
        self._drafts.written.append(written)
        if block.has_fault or not block.has_call:
            self._drop_drafts()

    def _add_reasoning(self, text: str) -> None:
        if self._drafts and text.isspace():
            self._drafts.written.append(text)
        elif text:
            self._drop_drafts()
            self._events.append(Reasoning(text))

    def _drop_drafts(self) -> None:
        drafts, self._drafts = self._drafts, None
        if drafts:
            self._add_reasoning("".join(drafts.written))

    def _settle_drafts(self, whole: bool) -> None:
        """Decides on the drafts at the reply's end. Had it gone on, a real call might have come."""
        if whole and not self.calls and (drafts := self._drafts):
            self._drafts, self.reasoning_tokens = None, drafts.tokens_before
            self._add_output(drafts.output)
        self._drop_drafts()

    def _add_arguments(self, text: str) -> None:
        if text:
            self._add_event(Call(text, self.calls - 1))

    def _add_event(self, call: Call) -> None:
        if self._is_shown(call.index):
            self._events.append(call)

    def _is_shown(self, index: int) -> bool:
        return index == 0 or not (self._tools and self._tools.single)

    def _hashed_id(self, name: str, index: int) -> str:
        """Like the tokens, it follows from the request and its seed."""
        origin = f"{self._request.options.seed} {self._prompt_hash} {index + 1}"
        return f"call_{hashlib.sha256(origin.encode()).hexdigest()[:24]}"

    @cached_property
    def _prompt_hash(self) -> str:
        return hashlib.sha256(array("I", self._request.prompt)).hexdigest()


class WholeCharacters:
    """Passes JSON through as it arrives, with U+FFFD for the escape of each lone surrogate.

    Clients decode such an escape to a string that they cannot encode again, so their next turn
    would fail.
    """

    def __init__(self) -> None:
        self._held = ""

    def push(self, text: str) -> str:
        text, self._held = self._held + text, ""
        return _ESCAPE.sub(self._mend, text) if "\\" in text else text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return re.sub(_HIGH, "\ufffd", held)

    def _mend(self, escape: re.Match[str]) -> str:
        if escape["undecided"]:
            self._held = escape[0]
            return ""
        return "\ufffd" if escape["half"] else escape[0]
