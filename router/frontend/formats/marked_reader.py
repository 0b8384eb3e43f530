"""Reads a reply into its thinking block, its text and its tool calls."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from paceline.common.reply_parts import Place, ReplyParts
from paceline.proto.control_pb2 import Markers
from paceline.proto.wire_pb2 import THINKING_AHEAD, THINKING_OPEN
from paceline.router.frontend.formats.call_reader import CallBlock, CallingReader
from paceline.router.frontend.formats.call_syntax import CallReader, Cursor
from paceline.router.frontend.formats.chat_format import ChatFormat
from paceline.router.frontend.formats.tool_set import ToolSet
from paceline.router.request import Request


class Unmarked(NamedTuple):
    """Where calls may start without their marker token."""

    first: re.Pattern[str]  # their first character
    leading: bool  # only at the start of the answer
    spelled_marker: str = ""  # text that is as good as the token


class CallTokens(NamedTuple):
    """The added tokens, as a call's reader sees them."""

    opener: str
    closer: str
    markers: Mapping[int, str]  # those two, and the ones that divide a call
    others: frozenset[int]  # which a string keeps, even if they are special


class Quirks(NamedTuple):
    """How a family's replies differ from the plainest."""

    unmarked: Unmarked | None
    tokens: CallTokens
    thinking_label: str
    leading_newlines: bool = False  # the reply starts with some that are no part of it
    call_id: Callable[[str, int], str] | None = None  # from a call's name and index


class _ThoughtEnd(NamedTuple):
    """Where the thinking ended, within a block that goes on."""

    written: str  # before it
    position: int  # after it


class MarkedReader(CallingReader):
    """Reads a `MarkedFormat`'s reply. Without tools on offer, a call's markers are text.

    A block that lacks its marker, or is inside the thinking, is doubtful until it names an offered
    tool: it may be a mention or an answer.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        request: Request,
        tools: ToolSet | None,
        calls: CallReader | None,
        quirks: Quirks,
    ) -> None:
        super().__init__(request, tools, quirks.call_id)
        self._think = chat_format.thinking or Markers()
        self._call_reader, self._quirks, self._tokens = calls, quirks, quirks.tokens
        self._parts = ReplyParts(
            self._think, chat_format.tool_call or Markers(), request.parameters
        )
        self._move_to(self._parts.start)
        # Such an answer is read as it stands: whatever its strings hold, or newlines it has.
        self._has_grammar = self._place.shaped and bool(request.parameters.grammar)
        needs_marker = self._has_grammar and chat_format.marks_calls
        self._unmarked = quirks.unmarked if tools and not needs_marker else None
        # A call may lack the section around it, unless only that would wake its grammar.
        openers = [self._tokens.opener] if tools else []
        openers += [calls.start] if calls and tools and not tools.enforced else []
        self._openers = {token for token, each in self._tokens.markers.items() if each in openers}
        self._at_start, self._skips_newlines = True, quirks.leading_newlines
        self._label: str | None = None  # as much of the thinking label as has come, if it is due
        self._block: CallBlock | None = None
        self._draft_marker: str | None = None  # what opened the block, if that was in the thinking
        self._tokens_before_draft = 0
        self._thought_end: _ThoughtEnd | None = None

    def _move_to(self, place: Place) -> None:
        self._place, self._thinks = place, place.thinking == THINKING_OPEN
        self._movers = self._parts.movers(place)

    def _pass(self, token: int) -> None:
        if self._movers is None or token in self._movers:
            place, _ = self._parts.after(self._place, token)
            if place != self._place:
                self._move_to(place)

    def is_marker(self, token: int) -> bool:
        if self._divides_reply(token) or token in self._openers:
            return True
        if (block := self._block) is None:
            return False
        return token in self._tokens.markers or (
            block.text.in_string and token in self._tokens.others
        )

    def _divides_reply(self, token: int) -> bool:
        if self._thinks:
            return token == self._think.close
        place = self._place
        if place.thinking == THINKING_AHEAD and token == self._think.open:
            return True
        return self._has_grammar and bool(place.newlines) and token in self._parts.newlines

    def mark(self, token: int, spelling: str) -> None:
        if self._divides_reply(token):
            self._start_part(token, spelling)
            return
        if token in self._openers and self._thought_end:
            self._end_blocks(whole=False)  # the model broke off its draft, and starts afresh
        self._pass(token)
        self._read([spelling] if token in self._tokens.markers else spelling)
        if self._thinks:
            self.reasoning_tokens += 1

    def _start_part(self, token: int, spelling: str) -> None:
        block = self._block
        outlasts = self._thinks and block is not None and block.has_call
        if not outlasts:
            self._end_blocks(whole=True)
        self._pass(token)
        self._at_start, self._label = True, "" if self._thinks else None
        self._skips_newlines = not self._has_grammar or self.calls > 0
        if block and outlasts:
            # The marker is part of a string, unless a budget may have forced it there.
            is_text = block.text.in_string and not self._request.options.HasField(
                "thinking_token_budget"
            )
            atoms, added = block.text.atoms, [spelling] if is_text else []
            self._thought_end = _ThoughtEnd("".join(atoms), len(atoms) + len(added))
            self._read(added)

    def count(self, token: int) -> None:
        if self._thinks:
            self.reasoning_tokens += 1
        self._pass(token)

    def write(self, text: str) -> None:
        while text and self._block is None:
            text = self._write_outside(text)
        if text and (block := self._block):
            block.push(text)
            if rest := self._take_from(block):
                self._read(rest)

    def flush(self, whole: bool) -> None:
        self._end_blocks(whole)
        self._settle_drafts(whole)

    def _read(self, atoms: Sequence[str]) -> None:
        """Reads one atom at a time, as a block may end at any and leave some for what follows."""
        unread = list(reversed(atoms))
        while unread:
            atom = unread.pop()
            if block := self._block:
                block.push((atom,))
                unread += reversed(self._take_from(block))
            elif len(atom) > 1:
                unread += self._mark_outside(atom)
            else:
                unread += self._write_outside(atom)[::-1]

    def _end_blocks(self, whole: bool) -> None:
        while block := self._block:
            # Only a call that closes itself can have outlasted the thinking.
            block.end(whole=whole and not self._thought_end)
            self._read(self._take_from(block))

    def _take_from(self, block: CallBlock) -> list[str]:
        """Returns what the block has left unread, if it is over."""
        marker, text = self._draft_marker, block.text
        if marker is None:
            self._add_output(block.take())
        if not (block.ended or (block.has_fault and marker is not None)):
            return []
        end = text.position if marker is None else self._end_draft(block, marker)
        if block.doubtful and not (end or marker):  # or the same block would start again
            self._place_text(text.atoms[0])
            end = 1
        if marker is None or self._thought_end:
            self._skips_newlines = not block.doubtful or bool(self._thought_end)
        self._end_arguments()
        self._block = self._draft_marker = self._thought_end = None
        return text.atoms[end:]

    def _end_draft(self, block: CallBlock, marker: str) -> int:
        """Returns where the rest starts. Of a broken draft, that is no later than the answer."""
        written, end, rest = block.text.since(0), block.text.position, ""
        if (thought := self._thought_end) and (block.has_fault or end <= thought.position):
            written, rest = written[: len(thought.written)], thought.written[len(written) :]
            end = thought.position
        self._hold_draft(block, marker + written, self._tokens_before_draft)
        self._add_reasoning(rest)
        return end

    def _mark_outside(self, spelling: str) -> list[str]:
        """Returns the marker if it is the first atom of the block that it opens."""
        is_opener = any(self._tokens.markers[token] == spelling for token in self._openers)
        if not is_opener:
            self._place_text(spelling)
            return []
        self._at_start = self._skips_newlines = False
        self._label = None
        opens_section = spelling == self._tokens.opener
        if self._thinks:
            self._draft_marker = spelling if opens_section else ""
            self._tokens_before_draft = self.reasoning_tokens
        else:
            self._drop_drafts()
        self._open_block(doubtful=self._thinks or not opens_section)
        return [] if opens_section else [spelling]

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
        if not found:
            self._place_text(text)
            return ""
        self._place_text(text[: found.start()])
        self._open_block(doubtful=True)
        return text[found.start() :]

    def _place_text(self, text: str) -> None:
        if self._thinks:
            self._add_reasoning(text)
        else:
            super().write(text)

    def _open_block(self, doubtful: bool) -> None:
        assert self._call_reader
        text = Cursor(self._tokens.opener, self._tokens.closer, patient=not self._thinks)
        self._block = CallBlock(self._call_reader, text, self._is_call if doubtful else None)

    def _is_call(self, name: str) -> bool:
        assert self._tools
        assert self._block
        if self._tools.enforced and not self._place.shaped:
            return False  # no grammar woke, to hold it and the calls after it to their schemas
        marker = self._unmarked.spelled_marker if self._unmarked else ""
        is_marked = bool(marker) and self._block.text.since(0).lstrip().startswith(marker)
        return is_marked or name in self._tools.callable
