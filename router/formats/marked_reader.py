"""Reads a reply into its thinking block, its text and its tool calls."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from paceline.proto.control_pb2 import Markers
from paceline.proto.protocol.reply_parts import ReplyParts
from paceline.proto.wire_pb2 import THINKING_AHEAD, THINKING_OPEN
from paceline.router.core.request import Request
from paceline.router.formats.call_syntax import CallPiece, CallReader
from paceline.router.formats.calling_reader import CallingReader
from paceline.router.formats.chat_format import ChatFormat
from paceline.router.formats.events import Reasoning
from paceline.router.formats.tool_set import ToolSet


class Unmarked(NamedTuple):
    """Where calls may start without their marker token."""

    first: re.Pattern[str]  # their first character
    leading: bool  # only at the start of the answer
    spelled_marker: str = ""  # text that is as good as the token


class Quirks(NamedTuple):
    """How a family's replies differ from the plainest."""

    unmarked: Unmarked | None
    inner_markers: frozenset[int]
    thinking_label: str
    leading_newlines: bool = False  # the reply starts with some that are no part of it
    call_id: Callable[[str, int], str] | None = None  # from a call's name and index


class MarkedReader(CallingReader):
    """Without tools on offer, a call's markers are text.

    A *block* is text that goes to a `CallReader`. One that lacks its marker, or is inside the
    thinking block, is *doubtful* until it names an offered tool: it may be a mention or an answer.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        request: Request,
        tools: ToolSet | None,
        call_reader: Callable[[ToolSet], CallReader],
        quirks: Quirks,
    ) -> None:
        super().__init__(request, tools, quirks.call_id)
        self._think = chat_format.thinking or Markers()
        self._call = chat_format.tool_call or Markers()
        self._new_call_reader, self._quirks = call_reader, quirks
        self._parts = ReplyParts(self._think, self._call, request.parameters)
        self._place = self._parts.start
        # Such an answer is read as it stands: whatever its strings hold, or newlines it has.
        self._has_grammar = self._place.shaped and bool(request.parameters.grammar)
        needs_marker = self._has_grammar and chat_format.marks_calls
        self._unmarked = quirks.unmarked if tools and not needs_marker else None
        self._at_start, self._skips_newlines = True, quirks.leading_newlines
        self._label: str | None = None  # as much of the thinking label as has come, if it is due
        self._block: CallReader | None = None
        self._doubtful = self._block_has_call = False
        self._unplaced, self._unplaced_tokens = "", 0  # of a block that has no call yet

    @property
    def _thinks(self) -> bool:
        return self._place.thinking == THINKING_OPEN

    def is_marker(self, token: int) -> bool:
        place = self._place
        if self._thinks and token == self._think.close:
            return True
        if place.thinking == THINKING_AHEAD and token == self._think.open:
            return True
        if self._has_grammar and place.newlines and token in self._parts.newlines:
            return True
        if self._block is not None and token in self._quirks.inner_markers:
            return True
        return self._tools is not None and (token == self._call.open or self._closes_block(token))

    def _closes_block(self, token: int) -> bool:
        in_block = self._block is not None and not self._doubtful
        return in_block and self._call.HasField("close") and token == self._call.close

    def mark(self, token: int, spelling: str) -> None:
        if token in self._quirks.inner_markers and not self._closes_block(token):
            self._mark_within(token, spelling)
            return
        is_calls = token in (self._call.open, self._call.close)
        # A thinking budget may run out in the middle of a call, which then goes on.
        if is_calls or not (self._block_has_call and self._block and self._block.in_call):
            self.flush(whole=True)
        self._place, _ = self._parts.after(self._place, token)
        self._at_start = not is_calls
        self._label = "" if self._thinks and token == self._think.open else None
        self._skips_newlines = not self._has_grammar or self.calls > 0
        if self._tools and token == self._call.open:
            self._open_block(doubtful=self._thinks)
            if self._thinks:
                self._unplaced, self._unplaced_tokens = spelling, 1

    def _mark_within(self, token: int, spelling: str) -> None:
        self.count(token)
        if (block := self._block) is None:  # the text just before it has strayed
            self._place_text(spelling)
            return
        pieces = list(block.mark(spelling))
        is_call = not self._doubtful or bool(pieces and self._is_call(pieces[0].name))
        if is_call:
            self._add_calls(pieces)
        self._unplaced = "" if self._block_has_call else self._unplaced + spelling
        if token == self._call.close or (not is_call and (pieces or block.strayed)):
            self._end_block()

    def count(self, token: int) -> None:
        if self._block is None:
            self.reasoning_tokens += self._thinks
        elif self._doubtful:
            self._unplaced_tokens += self._thinks
        self._place, _ = self._parts.after(self._place, token)

    def write(self, text: str) -> None:
        while text:
            if self._block is None:
                text = self._write_outside(text)
            elif self._doubtful:
                # By characters, so that the verdict cannot depend on how the text was cut.
                text = text[self._try_character(self._block, text[0]) :]
            else:
                self._add_calls(self._block.push(text))
                self._unplaced = "" if self._block_has_call else self._unplaced + text
                return

    def flush(self, whole: bool) -> None:
        """Ends the open block. If it held no call, its text is text after all."""
        if self._block and whole:
            pieces = list(self._block.close())
            if not self._doubtful or (pieces and self._is_call(pieces[0].name)):
                self._add_calls(pieces)
        elif self._block and self._block_has_call:
            self.left_call_open = self._block.in_call
        self._end_block()

    def _write_outside(self, text: str) -> str:
        """Returns the rest, from where a block starts."""
        if self._label is not None:
            text, label = self._label + text, self._quirks.thinking_label
            self._label = text if len(text) < len(label) and label.startswith(text) else None
            text = text.removeprefix(label) if self._label is None else ""
        if self._skips_newlines:
            text = text.lstrip("\n")
            self._skips_newlines = not text
        found = None
        if text and (unmarked := self._unmarked) and not self._thinks:
            if not unmarked.leading:
                found = unmarked.first.search(text)
            elif self._at_start:
                found, self._at_start = unmarked.first.match(text), False
        start = found.start() if found else len(text)
        self._place_text(text[:start])
        if found:
            self._open_block(doubtful=True)
        return text[start:]

    def _place_text(self, text: str) -> None:
        if not self._thinks:
            super().write(text)
        elif text:
            self._events.append(Reasoning(text))

    def _open_block(self, doubtful: bool) -> None:
        assert self._tools
        self._block, self._doubtful = self._new_call_reader(self._tools), doubtful

    def _end_block(self) -> None:
        self._end_arguments()
        if not self._block_has_call:
            self._place_text(self._unplaced)
            self.reasoning_tokens += self._unplaced_tokens
        self._block, self._unplaced, self._unplaced_tokens = None, "", 0
        self._doubtful = self._block_has_call = False

    def _try_character(self, block: CallReader, character: str) -> bool:
        """Whether the doubtful block took it. If not, it may start another."""
        pieces = list(block.push(character))
        if pieces and self._is_call(pieces[0].name):
            self._add_calls(pieces)
            return True
        taken = not (pieces or block.strayed) or not self._unplaced
        self._unplaced += character * taken
        if pieces or block.strayed:
            self._end_block()
        return taken

    def _is_call(self, name: str) -> bool:
        assert self._tools
        if self._tools.enforced and not self._place.shaped:
            return False  # no grammar woke, to hold it and the calls after it to their schemas
        marker = self._unmarked.spelled_marker if self._unmarked else ""
        is_marked = bool(marker) and self._unplaced.lstrip().startswith(marker)
        return is_marked or name in self._tools.callable

    def _add_calls(self, pieces: Iterable[CallPiece]) -> None:
        before = self.calls
        super()._add_calls(pieces)
        if self.calls > before:
            self._block_has_call, self._doubtful = True, False
