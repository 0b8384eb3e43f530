"""The output of a text sequence, and where it stops.

Invariant: tokens are committed one at a time, so a reply cannot depend on how steps grouped them.
For each token: stop ids, stop strings, the grammar's end, then length. The first hit discards the
rest.

The experts that a sequence's tokens were routed to, gathered until it ends.
"""

import io

import numpy as np

from paceline.proto.control_pb2 import RoutedExpertsShape
from paceline.proto.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
)
from paceline.proto.routed_experts import id_type, row_bytes
from paceline.proto.wire_pb2 import Outcome
from paceline.router.core.scheduling.sequence import Kept
from paceline.router.errors import DeadEnd, GenerationFailed
from paceline.router.frontend.formats.chat_format import Event, ReplyReader
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.input.text_request import TextRequest
from paceline.router.frontend.output.reply import Reply
from paceline.router.frontend.output.text import Detokenizer, StopFinder


class Routes:
    def __init__(self, shape: RoutedExpertsShape) -> None:
        self._shape, self._row_bytes, self._rows = shape, row_bytes(shape), bytearray()

    def add(self, outcome: Outcome, *, has_picked: bool) -> None:
        """Rows come again after a preemption. Those that a token was picked from are final."""
        start = outcome.routed_from * self._row_bytes
        if start > len(self._rows):
            raise ValueError(f"no experts came for the rows before {outcome.routed_from}")
        if not has_picked:
            del self._rows[start:]
        self._rows += outcome.routed_experts[len(self._rows) - start :]

    def take_npy(self, rows: int) -> bytes:
        """A step may have run past the reply's end."""
        shape, file, held, self._rows = self._shape, io.BytesIO(), self._rows, bytearray()
        ids = np.frombuffer(held, id_type(shape), rows * shape.layers * shape.top_k)
        np.save(file, ids.reshape(rows, shape.layers, shape.top_k))
        return file.getvalue()


class TextReply(Reply):
    """Decodes tokens, looks for stop strings, and has the chat's format sort the text."""

    def __init__(self, request: TextRequest, tokenizer: Tokenizer) -> None:
        super().__init__(request)
        options, chat_format = request.options, request.chat_format
        self._stop_ids, self._tokenizer = request.stop_ids, tokenizer
        self._min_tokens, self._max_tokens = options.min_tokens, options.max_tokens
        self._detokenizer = Detokenizer(tokenizer, request.prompt, options.keep_special_tokens)
        self._stops = StopFinder(tuple(options.stop), options.include_stop_str_in_output)
        self._reader = chat_format.reader(request, request.tools) if chat_format else ReplyReader()
        self._routes = Routes(request.routed_experts) if request.routed_experts else None
        self.route_bytes = row_bytes(request.routed_experts) if request.routed_experts else 0

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.reasoning_tokens

    def _commit(self, outcome: Outcome) -> Kept:
        tokens, before = outcome.tokens[:], self.length
        if not before:
            self.prompt_logprobs += outcome.prompt_logprobs
        last = before + len(tokens) if outcome.complete else 0
        for token in tokens:
            if not (self.finish_reason or self.error):
                self._commit_token(token, self.length + 1 == last)
        del tokens[self.length - before :]
        if self._wants_logprobs:
            self._unread.logprobs.extend(outcome.logprobs[: len(tokens)])
        if self._routes:
            self._routes.add(outcome, has_picked=before > 0)
        if self.finish_reason:
            self._hand_over_routes()
        if outcome.error and not self.ended:
            self.error = (DeadEnd if outcome.dead_end else GenerationFailed)(outcome.error)
        return tokens, self.ended

    def abort(self) -> None:
        self._write_held_text(may_stop=False)
        self._reader.flush(whole=False)
        super().abort()
        self._hand_over_routes()

    def _hand_over_routes(self) -> None:
        if self._routes and self.length:
            rows = len(self.request.prompt) + self.length - 1
            self._unread.routed_experts = self._routes.take_npy(rows)

    def _take_events(self) -> list[Event]:
        return self._reader.take()

    def _commit_token(self, token: int, completes_grammar: bool) -> None:
        self.length += 1
        self._unread.token_ids.append(token)
        if is_stop_id := token in self._stop_ids:
            self._unread.stop_token_id = token
        else:
            self._add_text(token)
        stopped = is_stop_id or completes_grammar
        if stopped or self._stops.found or self.length == self._max_tokens:
            self._finish(stopped)

    def _add_text(self, token: int) -> None:
        may_stop = self.length > self._min_tokens and not self._reader.in_header
        is_marker = self._reader.is_marker(token)
        # A budget may end thinking in the middle of a character, and a special token has no text.
        unfinished = self._detokenizer.end_part() if is_marker else ""
        text = self._stops.push(unfinished + self._detokenizer.push(token), may_stop)
        if is_marker:
            # A stop string can be a marker's spelling, but cannot reach past one.
            text += self._stops.flush()
            spelling = self._tokenizer.spelling(token)
            self._reader.write(text.removesuffix(spelling))
            self._reader.mark(token, spelling)
        else:
            self._reader.count(token)
            self._reader.write(text)

    def _write_held_text(self, *, may_stop: bool) -> None:
        rest = self._stops.push(self._detokenizer.flush(), may_stop)
        self._reader.write(rest + self._stops.flush())

    def _finish(self, stopped: bool) -> None:
        if not self._stops.found:
            self._write_held_text(may_stop=self.length > self._min_tokens)
        # The client's own stops may fall anywhere in a call. A special token is the model's end.
        last = self._unread.token_ids[-1]
        is_clients = last in self.request.options.stop_token_ids
        is_clients = is_clients and last not in self._tokenizer.special_ids
        self._reader.flush(whole=stopped and not (self._stops.found or is_clients))
        if self._stops.found:
            self._unread.stop_string = self._stops.found
        self.finish_reason = FINISH_REASON_LENGTH
        if stopped or self._stops.found:
            called = self._reader.calls and not (self._stops.found or self._reader.left_call_open)
            self.finish_reason = FINISH_REASON_TOOL_CALLS if called else FINISH_REASON_STOP
        self._unread.finish_reason = self.finish_reason
