"""A reply that is held to the tokens that a client claims for it."""

from copy import copy

from paceline.proto.inference_pb2 import FINISH_REASON_STOP
from paceline.proto.wire_pb2 import Outcome
from paceline.router.core.scheduling.sequence import Kept
from paceline.router.errors import DeadEnd
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.input.text_request import TextRequest
from paceline.router.frontend.output.text_reply import TextReply


class CheckedReply(TextReply):
    """It stops where a reply would, or where the claim ends or differs."""

    def __init__(self, request: TextRequest, tokenizer: Tokenizer) -> None:
        super().__init__(request, tokenizer)
        self.first_mismatch: int | None = None
        self._claimed = request.parameters.expected_tokens

    def _commit(self, outcome: Outcome) -> Kept:
        # Rank 0 sends no pick after one that differs.
        picks, at = outcome.tokens, self.length + len(outcome.tokens) - 1
        if differs := bool(picks) and picks[-1] != self._claimed[at]:
            outcome = copy(outcome)
            del outcome.tokens[-1]
        kept, ended = super()._commit(outcome)
        is_whole = self.length == len(self._claimed)
        if self.error and not isinstance(self.error, DeadEnd):
            return kept, True
        if ended or differs or is_whole:
            self.first_mismatch = None if is_whole and self.finish_reason else self.length
            self.error, self.finish_reason = None, self.finish_reason or FINISH_REASON_STOP
        return kept, self.ended
