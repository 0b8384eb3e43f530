"""The record of a sequence's output, from which every API reads.

Invariant: tokens are committed one at a time, so a reply cannot depend on how steps grouped them.
For each token: stop ids, stop strings, the grammar's end, then length. The first hit discards the
rest.
"""

from paceline.proto.control_pb2 import Model
from paceline.proto.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    Choice,
    FinishReason,
    Logprobs,
)
from paceline.proto.wire_pb2 import THINKING_CLOSED, Outcome
from paceline.router.core.errors import DeadEnd, GenerationFailed, RequestError
from paceline.router.core.request import Request
from paceline.router.formats.tokenizer import Tokenizer
from paceline.router.output.chat_reply import ChatReply
from paceline.router.output.text import Detokenizer, StopFinder


class Reply:
    def __init__(self, request: Request, model: Model, tokenizer: Tokenizer) -> None:
        options = request.options
        self.length = 0
        self.ended = False
        self.finish_reason = FinishReason.ValueType(0)
        self.error: RequestError | None = None
        self.prompt_logprobs: list[Logprobs] = []
        self._request, self._tokenizer = request, tokenizer
        self._min_tokens, self._max_tokens = options.min_tokens, options.max_tokens
        self._detokenizer = Detokenizer(tokenizer, request.prompt, options.keep_special_tokens)
        self._stops = StopFinder(tuple(options.stop), options.include_stop_str_in_output)
        has_parts = request.offer or request.parameters.thinking != THINKING_CLOSED
        self._chat = ChatReply(request, model) if request.is_chat and has_parts else None
        self._unread = Choice(index=request.choice)
        self._unread_text: list[str] = []
        self._write = self._chat.write if self._chat else self._unread_text.append

    @property
    def reasoning_tokens(self) -> int:
        return self._chat.reasoning_tokens if self._chat else 0

    def commit(self, outcome: Outcome) -> int:
        """Returns how many of the outcome's tokens the reply keeps."""
        before, last = self.length, len(outcome.tokens) - 1
        self.prompt_logprobs += outcome.prompt_logprobs
        for index, token in enumerate(outcome.tokens):
            if not self.ended:
                self._commit_token(token, completes_grammar=outcome.complete and index == last)
        if outcome.logprobs:
            self._unread.logprobs.extend(outcome.logprobs[: self.length - before])
        if outcome.error and not self.ended:
            self.ended = True
            self.error = (DeadEnd if outcome.dead_end else GenerationFailed)(outcome.error)
        return self.length - before

    def take(self) -> Choice:
        """What was committed since the last call."""
        choice, self._unread = self._unread, Choice(index=self._request.choice)
        choice.text = "".join(self._unread_text)
        self._unread_text.clear()
        if self._chat:
            self._chat.take(choice)
        return choice

    def _commit_token(self, token: int, completes_grammar: bool) -> None:
        self.length += 1
        self._unread.token_ids.append(token)
        if is_stop_id := token in self._request.stop_ids:
            self._unread.stop_token_id = token
        else:
            self._add_text(token)
        stopped = is_stop_id or completes_grammar
        if stopped or self._stops.found or self.length == self._max_tokens:
            self._finish(stopped)

    def _add_text(self, token: int) -> None:
        text = self._stops.push(self._detokenizer.push(token), self.length > self._min_tokens)
        if self._chat and self._chat.is_marker(token):
            # A stop string can be a marker's spelling, but cannot reach past one.
            text += self._stops.flush()
            self._write(text.removesuffix(self._tokenizer.spelling(token)))
            self._chat.mark(token)
            return
        if self._chat:
            self._chat.count()
        self._write(text)

    def _finish(self, stopped: bool) -> None:
        if not self._stops.found:
            rest = self._stops.push(self._detokenizer.flush(), self.length > self._min_tokens)
            self._write(rest + self._stops.flush())
        if self._chat:
            self._chat.flush()
        if self._stops.found:
            self._unread.stop_string = self._stops.found
        self.ended, self.finish_reason = True, FINISH_REASON_LENGTH
        if stopped or self._stops.found:
            called = self._chat and self._chat.calls and not self._stops.found
            self.finish_reason = FINISH_REASON_TOOL_CALLS if called else FINISH_REASON_STOP
        self._unread.finish_reason = self.finish_reason
