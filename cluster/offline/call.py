"""One call of `LLM`, which checks all its prompts and then feeds them to the engine.

Invariant: until its turn comes, a prompt holds only its seed and its time. Its request, which may
be large with tools or a schema, is made once to be checked and again to be served.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from paceline.cluster.client import PacelineError
from paceline.cluster.embedded.client import caller_named
from paceline.cluster.offline.outputs import Job, RequestOutput
from paceline.cluster.offline.prompts import Tokenization, given_text
from paceline.cluster.offline.sampling_params import SamplingParams, request_of
from paceline.cluster.patience import Patience
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.errors import InvalidRequest, NotReady, Overloaded, RequestError
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.grpc.status import code_of
from paceline.router.frontend.parsing import set_field
from paceline.router.frontend.ports import RETRY_AFTER_SECONDS


class Checked(NamedTuple):
    """What is kept of a prompt that has passed."""

    place: int  # in its call
    number: int  # among all the prompts of its `LLM`
    seed: int
    arrived: float


class Result(NamedTuple):
    place: int  # of its prompt
    output: RequestOutput


@dataclass(frozen=True)
class Call:
    engine: Engine
    prompts: Sequence[Any]
    read: Callable[[Any], GenerateRequest]
    params: Sequence[SamplingParams]
    priorities: Sequence[int]
    tokenization: Tokenization

    def check(self, place: int, number: int, seeds: Iterator[int]) -> Checked:
        """Refuses a bad prompt. Its seed is drawn here, as the order of arrival may vary."""
        try:
            request = self._request(place)
            seed = 0 if request.HasField("seed") else next(seeds)
            options = self.engine.validator.validate(request, seed).options
        except (InvalidRequest, ValueError) as error:
            raise ValueError(f"prompt {place}: {error}") from None
        return Checked(place, number, options.seed, time.monotonic())

    async def results(self, prompts: Sequence[Checked], most_open: int) -> AsyncGenerator[Result]:
        """Yields the results as they end. The first failure cancels the rest."""
        unsent, patience = iter(prompts), Patience()
        ended = asyncio.Queue[Result | Exception]()

        async def keep_sending() -> None:
            try:
                for prompt in unsent:
                    outcome = await patience.until_answered(
                        partial(self._outcome, prompt), _seconds_to_wait
                    )
                    if isinstance(outcome, RequestError):
                        raise _for_the_script(outcome, prompt.place)
                    ended.put_nowait(Result(prompt.place, outcome))
            except Exception as error:
                ended.put_nowait(error)

        senders = [asyncio.create_task(keep_sending()) for _ in prompts[:most_open]]
        try:
            for _ in prompts:
                if isinstance(result := await ended.get(), Exception):
                    raise result
                yield result
        finally:
            for sender in senders:
                sender.cancel()

    def _request(self, place: int) -> GenerateRequest:
        validator, request = self.engine.validator, self.read(self.prompts[place])
        set_field(request, "priority", self.priorities[place])
        request.MergeFrom(request_of(self.params[place], validator.max_length))
        self.tokenization.apply(request, validator)
        # Unlike a server, vLLM's LLM lets a reply that cannot fit run to the context's end.
        request.clamp_max_tokens = True
        return request

    async def _outcome(self, prompt: Checked) -> RequestOutput | RequestError:
        request = self._request(prompt.place)
        request.seed, caller = prompt.seed, caller_named(str(prompt.number))
        try:
            async with self.engine.serve(caller, request, whole=True) as (generation,):
                deltas = await generation.whole()
                job = Job(
                    prompt.number,
                    request,
                    list(generation.request.prompt),
                    given_text(self.prompts[prompt.place]),
                    self.engine.validator.tokenizer,
                    self.params[prompt.place].detokenize,
                    prompt.arrived,
                )
                return job.output(generation, deltas)
        except RequestError as error:
            return error


def _seconds_to_wait(outcome: RequestOutput | RequestError) -> float | None:
    """The core always has room, but the grammar compiler may be busy or have been lost."""
    return RETRY_AFTER_SECONDS if isinstance(outcome, Overloaded | NotReady) else None


def _for_the_script(error: RequestError, place: int) -> Exception:
    message = f"prompt {place}: {error}"
    if isinstance(error, InvalidRequest):
        return ValueError(message)
    return PacelineError(code_of(error), message)
