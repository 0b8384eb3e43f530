"""A request as the scheduler and the ranks know it: tokens, and how to pick more."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.wire_pb2 import SamplingParameters

SEED_BITS = 53  # of a seed that is not the client's, so that it survives any JSON reader


def token_bytes(top_logprobs: int | None) -> int:
    """What a token of unread output counts for."""
    return 16 if top_logprobs is None else 48 + 8 * top_logprobs


def choice_seed(seed: int, index: int) -> int:
    """Later choices' seeds are hashed, so that requests with nearby seeds share no reply."""
    if index == 0:
        return seed
    digest = hashlib.sha256(f"{seed} {index}".encode()).digest()
    return int.from_bytes(digest) % (1 << SEED_BITS)


class Caller(NamedTuple):
    """What a port knows of a request before it reads it."""

    request_id: str
    arrived: float  # on the monotonic clock
    tenant: int  # of its API key


@dataclass(frozen=True)
class Request:
    """A request that has passed validation: it can finish when it runs alone."""

    prompt: Sequence[int]
    parameters: SamplingParameters
    choice: int = 0
    template_date: str = ""  # the day that its chat template took for today, if it reads one

    @property
    def options(self) -> GenerateRequest:
        return self.parameters.options

    def choices(self) -> list[Self]:
        """They differ in their seeds alone, and only the first scores the prompt."""
        return [self, *map(self._later_choice, range(1, self.options.n))]

    def _later_choice(self, index: int) -> Self:
        parameters = SamplingParameters()
        parameters.CopyFrom(self.parameters)
        parameters.options.seed = choice_seed(self.options.seed, index)
        parameters.options.ClearField("prompt_logprobs")
        return replace(self, parameters=parameters, choice=index)
