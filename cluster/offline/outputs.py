"""Presents a response in the shape of vLLM's results."""

import io
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.proto.inference_pb2 import (
    FINISH_REASON_LENGTH,
    Choice,
    GenerateRequest,
    GenerateResponse,
    Logprobs,
)
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.output.generation import Generation
from paceline.router.frontend.output.reply import Delta
from paceline.router.frontend.output.response import response_of
from paceline.router.frontend.output.text import Detokenizer


@dataclass
class Logprob:
    logprob: float
    rank: int | None  # only among the best
    decoded_token: str | None


SampleLogprobs = list[dict[int, Logprob]]
PromptLogprobs = list[dict[int, Logprob] | None]


@dataclass
class RequestStateStats:
    """Times are in seconds: `arrival_time` by `time.time`, and each `_ts` by `time.monotonic`."""

    num_generation_tokens: int
    arrival_time: float
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float
    last_token_ts: float
    first_token_latency: float


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: SampleLogprobs | None
    finish_reason: str
    stop_reason: int | str | None
    routed_experts: NDArray[Any] | None = field(default=None, repr=False, compare=False)
    message: dict[str, Any] | None = field(default=None, repr=False)
    """A chat's `text` sorted into an assistant's message, with any reasoning and tool calls."""
    seed: int | None = None
    """With `n=1`, it repeats or verifies this output alone."""

    def finished(self) -> bool:
        return True


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int = field(compare=False)
    seed: int
    system_fingerprint: str
    finished: bool = True
    template_date: str | None = None
    """The day that a chat's template took for today, if it reads the date."""
    metrics: RequestStateStats | None = field(default=None, repr=False, compare=False)


@dataclass
class Job:
    """A request, with what it takes to present its response."""

    number: int
    request: GenerateRequest
    prompt: list[int]
    text: str | None  # of the prompt, if the script gave one
    tokenizer: Tokenizer
    detokenize: bool
    arrived: float  # Its wait for a place in the router's queue counts too.

    def output(self, generation: Generation, deltas: list[Delta]) -> RequestOutput:
        response = response_of(generation, deltas, first=True)
        request, scored = self.request, map(self._position, response.prompt_logprobs)
        is_chat = request.HasField("chat")
        return RequestOutput(
            request_id=str(self.number),
            prompt=self.tokenizer.decode_long(self.prompt) if is_chat else self.text,
            prompt_token_ids=self.prompt,
            prompt_logprobs=[None, *scored] if request.HasField("prompt_logprobs") else None,
            outputs=list(map(self._completion, response.choices)),
            num_cached_tokens=response.usage.cached_tokens,
            seed=response.seed,
            system_fingerprint=response.system_fingerprint,
            template_date=response.template_date or None,
            metrics=self._metrics(response, generation),
        )

    def _metrics(self, response: GenerateResponse, generation: Generation) -> RequestStateStats:
        """Has the first choice's times, but the last token of them all."""
        times = [choice.times for choice in generation.statistics()]
        return RequestStateStats(
            num_generation_tokens=response.usage.completion_tokens,
            arrival_time=time.time() - (time.monotonic() - self.arrived),
            queued_ts=self.arrived,
            scheduled_ts=times[0].admitted,
            first_token_ts=times[0].first_token,
            last_token_ts=max(each.last_token for each in times),
            first_token_latency=times[0].first_token - self.arrived,
        )

    def _completion(self, choice: Choice) -> CompletionOutput:
        scored, is_chat = self.request.HasField("logprobs"), self.request.HasField("chat")
        text = self._unsorted_text(choice) if is_chat else choice.text
        # The model's own end is no reason, in vLLM.
        own_stop = choice.HasField("stop_token_id") and (
            choice.stop_token_id in self.request.stop_token_ids
        )
        return CompletionOutput(
            index=choice.index,
            text=text if self.detokenize else "",
            token_ids=list(choice.token_ids),
            cumulative_logprob=sum(each.logprob for each in choice.logprobs) if scored else None,
            logprobs=list(map(self._position, choice.logprobs)) if scored else None,
            finish_reason="length" if choice.finish_reason == FINISH_REASON_LENGTH else "stop",
            stop_reason=choice.stop_token_id if own_stop else choice.stop_string or None,
            routed_experts=np.load(io.BytesIO(npy)) if (npy := choice.routed_experts) else None,
            message=_message(choice) if is_chat else None,
            seed=choice.seed,
        )

    def _unsorted_text(self, choice: Choice) -> str:
        """Scripts for vLLM look for the thinking block and the calls in the text."""
        tokens = choice.token_ids[: -1 if choice.HasField("stop_token_id") else None]
        decoder = Detokenizer(self.tokenizer, self.prompt, self.request.keep_special_tokens)
        text = "".join(map(decoder.push, tokens)) + decoder.flush()
        if choice.stop_string and choice.stop_string in text:
            before, stop, _ = text.rpartition(choice.stop_string)
            return before + stop if self.request.include_stop_str_in_output else before
        return text

    def _position(self, entry: Logprobs) -> dict[int, Logprob]:
        """The token that stands there comes first."""

        def candidate(token: int, logprob: float, rank: int | None) -> tuple[int, Logprob]:
            spelling = self.tokenizer.spelling(token) if self.detokenize else None
            return token, Logprob(logprob, rank, spelling)

        ranks = range(1, len(entry.top_ids) + 1)
        best = map(candidate, entry.top_ids, entry.top_logprobs, ranks)
        return dict([candidate(entry.token_id, entry.logprob, None), *best])


def _message(choice: Choice) -> dict[str, Any]:
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for call in choice.tool_calls
    ]
    optional = {"reasoning": choice.reasoning, "tool_calls": calls}
    present = {name: value for name, value in optional.items() if value}
    return {"role": "assistant", "content": choice.text, **present}
