"""A request as a frontend hands it to the core: tokens, and how to sample more."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import repeat
from typing import NamedTuple, Self

from paceline.proto.control_pb2 import Model, RoutedExpertsShape
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.wire_pb2 import SamplingParameters

SEED_BITS = 53  # A seed that is not the client's must survive any JSON reader.


def token_bytes(top_logprobs: int | None) -> int:
    """Returns how many bytes a token of unread output counts for."""
    return 16 if top_logprobs is None else 48 + 8 * top_logprobs


def fresh_seeds(model: Model) -> Iterator[int]:
    """Returns the seeds of the requests that have none. Under --seed, they follow from that.

    Unlike a generator, the iterator can be shared by threads.
    """
    source = random.Random(model.seed) if model.HasField("seed") else random.SystemRandom()
    return map(source.getrandbits, repeat(SEED_BITS))


def choice_seed(seed: int, index: int) -> int:
    """Later choices' seeds are hashed, so that requests with nearby seeds share no reply."""
    if index == 0:
        return seed
    digest = hashlib.sha256(f"{seed} {index}".encode()).digest()
    return int.from_bytes(digest) % (1 << SEED_BITS)


class PauseMode(StrEnum):
    """What a pause does with the open requests."""

    ABORT = "abort"
    WAIT = "wait"
    KEEP = "keep"


class Caller(NamedTuple):
    """What a port knows of a request before it reads it."""

    request_id: str
    arrived: float  # It is on the monotonic clock.
    tenant: int  # This is the number of its API key.


@dataclass(frozen=True)
class Request:
    """A request that has passed validation: it can finish when it runs alone."""

    prompt: Sequence[int]
    parameters: SamplingParameters
    choice: int = 0
    template_date: str = ""  # This is the day that its chat template took for today, if any.
    stop_ids: frozenset[int] = frozenset()
    routed_experts: RoutedExpertsShape | None = None  # It is set if the client wants them.

    @property
    def options(self) -> GenerateRequest:
        return self.parameters.options

    def choices(self) -> list[Self]:
        """Returns its `n` choices. They differ in their seeds, and the first scores the prompt."""
        return [self, *map(self._later_choice, range(1, self.options.n))]

    def _later_choice(self, index: int) -> Self:
        parameters = SamplingParameters()
        parameters.CopyFrom(self.parameters)
        parameters.options.seed = choice_seed(self.options.seed, index)
        parameters.options.ClearField("prompt_logprobs")
        return replace(self, parameters=parameters, choice=index)
