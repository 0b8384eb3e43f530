"""From the pieces of a reply's calls to their events, with indices and ids."""

import hashlib
from array import array
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from paceline.router.core.request import Request
from paceline.router.formats.call_block import CallBlock
from paceline.router.formats.call_syntax import CallPiece
from paceline.router.formats.chat_format import ReplyReader
from paceline.router.formats.events import Call, Reasoning, Text
from paceline.router.formats.tool_set import ToolSet
from paceline.router.formats.whole_characters import WholeCharacters


class _Drafts(NamedTuple):
    """Calls with which the thinking so far ends."""

    output: list[CallPiece | str]
    written: list[str]
    tokens_before: int  # of reasoning


class CallingReader(ReplyReader):
    """What the readers of replies with calls share. `call_id` is for a family with its own ids.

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

    def _add_output(self, output: Iterable[CallPiece | str]) -> None:
        """What a `CallBlock` has made out."""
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
        """At the reply's end. If that was cut short, a real call might yet have come."""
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
