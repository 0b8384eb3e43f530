"""Writes a generation's choices as OpenAI frames them, whole or as a stream's chunks."""

from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from typing import Any, Protocol

from paceline.proto import inference_pb2
from paceline.proto.inference_pb2 import Logprobs
from paceline.router.frontend.apis.openai.bodies import CompletionBody
from paceline.router.frontend.apis.shared.bodies import ChatBody, Sampled
from paceline.router.frontend.apis.shared.logprobs import (
    LOWEST_LOGPROB,
    best_logprobs,
    chat_logprobs,
    speller,
)
from paceline.router.frontend.apis.shared.replies import Json, weight_changes
from paceline.router.frontend.formats.chat_format import Call
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.output.generation import Generation
from paceline.router.frontend.output.reply import Delta

_FINISH_REASONS = {
    inference_pb2.FINISH_REASON_STOP: "stop",
    inference_pb2.FINISH_REASON_LENGTH: "length",
    inference_pb2.FINISH_REASON_TOOL_CALLS: "tool_calls",
    inference_pb2.FINISH_REASON_ABORT: "abort",
}


class Dialect(Protocol):
    """Spells a choice for one route: a chat's or a completion's."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def choice(self, generation: Generation, delta: Delta, index: int, first: bool) -> Json: ...


class ChatDialect:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._spells_ids = tokenizer, body.return_tokens_as_token_ids
        self._common, self._streams = _CommonFields(body), body.stream
        self._shows_reasoning = body.include_reasoning and not body.reasoning.exclude

    def choice(self, generation: Generation, delta: Delta, index: int, first: bool) -> Json:
        text, reasoning, calls = delta.by_kind()
        message: Json = {"role": "assistant", "content": ""} if first else {}
        if text or not self._streams:
            message["content"] = text or (None if calls else "")
        if reasoning and self._shows_reasoning:
            # vLLM's clients read the one name and SGLang's the other.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = list(map(self._call, calls))
        made = self._common.of(generation, delta, index)
        made["delta" if self._streams else "message"], made["logprobs"] = message, None
        if delta.encoded_logprobs:
            entries = chat_logprobs(delta.logprobs(), self._tokenizer, as_ids=self._spells_ids)
            made["logprobs"] = {"content": entries}
        return made

    def _call(self, call: Call) -> Json:
        made: Json = {"index": call.index} if self._streams else {}
        made["function"] = {"arguments": call.text}
        if call.name:
            made |= {"id": call.id, "type": "function"}
            made["function"]["name"] = call.name
        return made


class CompletionDialect:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, tokenizer: Tokenizer) -> None:
        self._body, self._tokenizer, self._common = body, tokenizer, _CommonFields(body)
        self._spell = speller(tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._offsets: Counter[int] = Counter()

    def choice(self, generation: Generation, delta: Delta, index: int, first: bool) -> Json:
        body, prompt = self._body, generation.request.prompt
        if body.max_tokens == 0:
            delta = Delta(delta.index, finish_reason=inference_pb2.FINISH_REASON_LENGTH)
        text, _, _ = delta.by_kind()
        echoes = first and body.echo
        made = self._common.of(generation, delta, index)
        made["text"] = self._tokenizer.decode_long(prompt) + text if echoes else text
        made["logprobs"] = None
        if body.logprobs is not None:
            entries = delta.logprobs()
            if echoes:
                scored = generation.replies[0].prompt_logprobs
                entries = chain([Logprobs(token_id=prompt[0])], scored, entries)
            logprobs = made["logprobs"] = self._logprobs(entries, index)
            if echoes:
                logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        if body.prompt_logprobs is not None:
            made["prompt_logprobs"] = prompt_logprobs(body, generation, self._tokenizer)
        if first and body.return_token_ids:
            made["prompt_token_ids"] = list(prompt)
        return made

    def _logprobs(self, entries: Iterable[Logprobs], index: int) -> Json:
        tokens, logprobs, tops, offsets = [], [], [], []
        for entry in entries:
            tokens.append(spelled := self._spell(entry.token_id))
            logprobs.append(logprob := max(entry.logprob, LOWEST_LOGPROB))
            ids, scores = _best(entry, self._body.logprobs)
            tops.append(top := dict(zip(map(self._spell, ids), scores, strict=True)))
            top[spelled] = logprob
            offsets.append(self._offsets[index])
            self._offsets[index] += self._tokenizer.characters_begun(entry.token_id)
        return {
            "tokens": tokens,
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
        }


class _CommonFields:
    """Writes the fields of a choice that both routes have."""

    def __init__(self, body: Sampled) -> None:
        self._returns_ids = body.return_token_ids
        self._seeds: dict[int, int] = {}  # by index, as a request's options are slow to read

    def of(self, generation: Generation, delta: Delta, index: int) -> Json:
        if (seed := self._seeds.get(index)) is None:
            seed = self._seeds[index] = generation.replies[delta.index].request.options.seed
        reason = _FINISH_REASONS.get(delta.finish_reason)
        fields: Json = {"index": index, "finish_reason": reason, "seed": seed}
        if delta.weight_changes:
            fields |= weight_changes(delta)
        if (matched := delta.stop_string or delta.stop_token_id) is not None:
            fields["stop_reason"] = matched
        if delta.routed_experts:
            fields["routed_experts"] = b64encode(delta.routed_experts).decode()
        if self._returns_ids:
            fields["token_ids"] = delta.token_ids
        return fields


def _best(entry: Logprobs, count: int | None) -> tuple[list[int], list[float]]:
    """A prompt's entries serve both `echo` and `prompt_logprobs`, which may ask for fewer."""
    return entry.top_ids[:count], best_logprobs(entry, count)


def prompt_logprobs(body: Sampled, generation: Generation, tokenizer: Tokenizer) -> list[Any]:
    """Gives them vLLM's shape. A token has a rank only if it is among the best."""

    def candidate(token: int, logprob: float, rank: int | None) -> tuple[str, Json]:
        fields = {"logprob": max(logprob, LOWEST_LOGPROB), "rank": rank}
        return str(token), {**fields, "decoded_token": tokenizer.spelling(token)}

    def position(entry: Logprobs) -> Json:
        best = enumerate(zip(*_best(entry, body.prompt_logprobs), strict=True), 1)
        ranked = (candidate(token, logprob, rank) for rank, (token, logprob) in best)
        return dict([candidate(entry.token_id, entry.logprob, None), *ranked])

    return [None, *map(position, generation.replies[0].prompt_logprobs)]


def totals(body: Sampled, generations: Sequence[Generation]) -> Json:
    """Returns `usage`, and the draft statistics in the place and shape that vLLM gives them."""
    usages = [generation.usage() for generation in generations]

    def total(name: str) -> int:
        return sum(getattr(usage, name) for usage in usages)

    prompt = total("prompt_tokens")
    completion = 0 if body.max_tokens == 0 else total("completion_tokens")
    by_accepted = zip_longest(*(usage.steps_by_accepted_drafts for usage in usages), fillvalue=0)
    histogram = list(map(sum, by_accepted))
    drafted, accepted = total("draft_tokens"), total("accepted_draft_tokens")
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": total("cached_tokens")},
        "completion_tokens_details": {"reasoning_tokens": total("reasoning_tokens")},
    }
    drafts = {
        "num_spec_steps": sum(histogram),
        "num_draft_tokens": drafted,
        "num_accepted_draft_tokens": accepted,
        "draft_acceptance_rate": accepted / (drafted or 1),
        "mean_acceptance_length": 1 + accepted / (sum(histogram) or 1),
        "acceptance_histogram": histogram or [0],
    }
    return {"usage": usage, "metrics": {"speculative_decoding": drafts}}
