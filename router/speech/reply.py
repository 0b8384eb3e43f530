"""The record of a speech sequence's output: Reply's counterpart, with rows of ids for tokens."""

from paceline.proto.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    Choice,
    FinishReason,
    Logprobs,
)
from paceline.proto.wire_pb2 import Outcome
from paceline.router.core.errors import GenerationFailed, RequestError
from paceline.router.core.request import Request


class SpeechReply:
    reasoning_tokens = 0

    def __init__(self, request: Request) -> None:
        self.length = 0
        self.finish_reason = FinishReason.ValueType(0)
        self.error: RequestError | None = None
        self.prompt_logprobs: list[Logprobs] = []
        self._max_tokens, self._unread = request.options.max_tokens, Choice()

    @property
    def ended(self) -> bool:
        return bool(self.finish_reason or self.error)

    def commit(self, outcome: Outcome) -> int:
        """A step makes at most one row."""
        if outcome.error:
            self.error = GenerationFailed(outcome.error)
        if not outcome.tokens:
            return 0
        self.length += 1
        self._unread.token_ids.extend(outcome.tokens)
        self._unread.logprobs.extend(outcome.logprobs)
        if outcome.complete or self.length == self._max_tokens:
            self.finish_reason = FINISH_REASON_STOP if outcome.complete else FINISH_REASON_LENGTH
            self._unread.finish_reason = self.finish_reason
        return 1

    def take(self) -> Choice:
        choice, self._unread = self._unread, Choice()
        return choice
