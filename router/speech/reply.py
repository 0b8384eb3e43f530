"""The output of a speech sequence, whose token is a row of ids."""

from paceline.proto.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from paceline.proto.protocol.tokens import pack
from paceline.proto.wire_pb2 import Outcome
from paceline.router.core.errors import GenerationFailed
from paceline.router.core.request import Request
from paceline.router.output.reply import Reply
from paceline.router.scheduling.sequence import Kept


class SpeechReply(Reply):
    needs_audio = True

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._codebooks = request.parameters.codebooks
        self.token_bytes *= self._codebooks

    def _commit(self, outcome: Outcome) -> Kept:
        """A step makes at most one row."""
        if outcome.error:
            self.error = GenerationFailed(outcome.error)
        if not outcome.tokens:
            return (), self.ended
        self.length += 1
        self._unread.token_ids.extend(outcome.tokens)
        self._unread.logprobs.extend(outcome.logprobs)
        if outcome.complete or self.length == self.request.options.max_tokens:
            self.finish_reason = FINISH_REASON_STOP if outcome.complete else FINISH_REASON_LENGTH
            self._unread.finish_reason = self.finish_reason
        return pack(outcome.tokens, self._codebooks), self.ended
