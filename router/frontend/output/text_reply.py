"""A text reply detokenises its updates, finds stop strings, and sorts the text into events.

Invariant: tokens are read one at a time, so a reply cannot depend on how steps grouped them. A stop
string ends it at the token that completes the string, whatever the core has sent after that token.
"""

import io

import numpy as np

from paceline.proto.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
)
from paceline.proto.routed_experts import id_type, row_bytes
from paceline.router.frontend.formats.chat_format import Event, ReplyReader
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.input.text_request import TextRequest
from paceline.router.frontend.output.reply import Reply
from paceline.router.frontend.output.text import Detokenizer, StopFinder
from paceline.router.updates import Ending, TokenUpdate


class TextReply(Reply):
    """Decodes tokens, looks for stop strings, and has the chat's format sort the text."""

    def __init__(self, request: TextRequest, tokenizer: Tokenizer) -> None:
        super().__init__(request)
        options, chat_format = request.options, request.chat_format
        self._stop_ids, self._tokenizer = request.stop_ids, tokenizer
        self._min_tokens = options.min_tokens
        self._detokenizer = Detokenizer(tokenizer, request.prompt, options.keep_special_tokens)
        self._stops = StopFinder(tuple(options.stop), options.include_stop_str_in_output)
        self._reader = chat_format.reader(request, request.tools) if chat_format else ReplyReader()
        self._routed_rows = bytearray()
        if request.routed_experts:
            self.routed_expert_bytes = row_bytes(request.routed_experts)

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.reasoning_tokens

    def abort(self) -> None:
        self._write_held_text(may_stop=False)
        self._reader.flush(whole=False)
        super().abort()
        self._hand_over_routed_experts()

    def _add(self, update: TokenUpdate) -> None:
        before, ending, unread = self.length, update.ending, self._unread
        for token in update.tokens:
            self.length += 1
            unread.token_ids.append(token)
            if token in self._stop_ids:
                unread.stop_token_id = token
                break
            self._add_text(token)
            if self._stops.found:
                ending = Ending.STOP_STRING
                break
        if not before:
            self.prompt_logprobs += update.prompt_logprobs
        if update.logprobs:
            unread.encoded_logprobs += update.logprobs[: self.length - before]
        if update.routed_experts:
            self._routed_rows += update.routed_experts
        if ending is None:
            return
        if ending is Ending.ERROR:
            self.ending, self.error = ending, update.error
        elif ending is Ending.MISMATCH:
            self._end(ending, FINISH_REASON_STOP)
        else:
            self._finish(ending)

    def _take_events(self) -> list[Event]:
        return self._reader.take()

    def _add_text(self, token: int) -> None:
        reader, detokenizer, stops = self._reader, self._detokenizer, self._stops
        may_stop = self.length > self._min_tokens and not reader.in_header
        if not reader.is_marker(token):
            reader.count(token)
            reader.write(stops.push(detokenizer.push(token), may_stop))
            return
        # A budget may end thinking in the middle of a character, and a special token has no text.
        text = detokenizer.end_part() + detokenizer.push(token)
        # A stop string can be a marker's spelling, but cannot reach past one.
        text = stops.push(text, may_stop) + stops.flush()
        spelling = self._tokenizer.spelling(token)
        reader.write(text.removesuffix(spelling))
        reader.mark(token, spelling)

    def _write_held_text(self, *, may_stop: bool) -> None:
        rest = self._stops.push(self._detokenizer.flush(), may_stop)
        self._reader.write(rest + self._stops.flush())

    def _finish(self, ending: Ending) -> None:
        if ending is not Ending.STOP_STRING:
            self._write_held_text(may_stop=self.length > self._min_tokens)
        if self._stops.found:
            self._reader.flush(whole=False)
            self._unread.stop_string, self._unread.stop_token_id = self._stops.found, None
            self._end(Ending.STOP_STRING, FINISH_REASON_STOP)
        elif ending is Ending.LENGTH:
            self._reader.flush(whole=False)
            self._end(ending, FINISH_REASON_LENGTH)
        else:
            self._reader.flush(whole=not self._is_clients_stop(self._unread.token_ids[-1]))
            called = self._reader.calls and not self._reader.left_call_open
            self._end(ending, FINISH_REASON_TOOL_CALLS if called else FINISH_REASON_STOP)
        self._hand_over_routed_experts()

    def _is_clients_stop(self, token: int) -> bool:
        """A client's own stops may fall anywhere in a call. A special token is the model's end."""
        is_listed = token in self.request.options.stop_token_ids
        return is_listed and token not in self._tokenizer.special_ids

    def _hand_over_routed_experts(self) -> None:
        """Writes them as a .npy file, without the rows that a step ran past the reply's end."""
        if (shape := self.request.routed_experts) and self.length:
            rows, file = len(self.request.prompt) + self.length - 1, io.BytesIO()
            held, self._routed_rows = self._routed_rows, bytearray()
            ids = np.frombuffer(held, id_type(shape), rows * shape.layers * shape.top_k)
            np.save(file, ids.reshape(rows, shape.layers, shape.top_k))
            self._unread.routed_experts = file.getvalue()
