from collections.abc import Sequence
from dataclasses import dataclass, replace

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.wire_pb2 import PickParameters
from paceline.router.formats.offer import Offer


def token_bytes(top_logprobs: int | None) -> int:
    """What a token of unread output counts for."""
    return 16 if top_logprobs is None else 48 + 8 * top_logprobs


@dataclass(frozen=True)
class Request:
    """A request that has passed validation: it can finish when it runs alone."""

    prompt: Sequence[int]
    parameters: PickParameters
    stop_ids: frozenset[int] = frozenset()
    is_chat: bool = False
    offer: Offer | None = None
    choice: int = 0

    @property
    def options(self) -> GenerateRequest:
        return self.parameters.options

    @property
    def codebooks(self) -> int:
        return self.parameters.codebooks

    def for_choice(self, index: int) -> "Request":
        """Choices differ in their seeds alone, and only the first scores the prompt."""
        if index == 0:
            return self
        parameters = PickParameters()
        parameters.CopyFrom(self.parameters)
        parameters.options.seed = (self.options.seed + index + 2**63) % 2**64 - 2**63
        parameters.options.ClearField("prompt_logprobs")
        return replace(self, parameters=parameters, choice=index)
