"""Writes a generation's choices as OpenAI frames them, whole or as a stream's chunks."""

from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, Protocol

from paceline.proto import inference_pb2
from paceline.proto.inference_pb2 import Choice, Logprobs, ToolCall
from paceline.router.frontend.apis.openai.bodies import CompletionBody
from paceline.router.frontend.apis.shared.bodies import ChatBody, Sampled
from paceline.router.frontend.apis.shared.replies import (
    LOWEST_LOGPROB,
    Json,
    chat_logprobs,
    weight_changes,
)
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.output.generation import Generation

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

    def choice(self, generation: Generation, choice: Choice, index: int, first: bool) -> Json: ...


class ChatDialect:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, tokenizer: Tokenizer) -> None:
        self._body, self._tokenizer, self._spell = body, tokenizer, _speller(body, tokenizer)

    def choice(self, generation: Generation, choice: Choice, index: int, first: bool) -> Json:
        stream = self._body.stream
        message: Json = {"role": "assistant", "content": ""} if first else {}
        if choice.text or not stream:
            message["content"] = choice.text or (None if choice.tool_calls else "")
        if choice.reasoning and self._body.include_reasoning and not self._body.reasoning.exclude:
            # vLLM's clients read the one name and SGLang's the other.
            message["reasoning"] = message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            message["tool_calls"] = [self._call(call) for call in choice.tool_calls]
        entries = choice.logprobs and chat_logprobs(choice.logprobs, self._tokenizer, self._spell)
        return {
            **_common(self._body, generation, choice, index),
            "delta" if stream else "message": message,
            "logprobs": {"content": entries} if entries else None,
        }

    def _call(self, call: ToolCall) -> Json:
        made: Json = {"function": {"arguments": call.arguments}}
        if call.name:
            made |= {"id": call.id, "type": "function"}
            made["function"]["name"] = call.name
        return {"index": call.index, **made} if self._body.stream else made


class CompletionDialect:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, tokenizer: Tokenizer) -> None:
        self._body, self._tokenizer = body, tokenizer
        self._offsets: Counter[int] = Counter()

    def choice(self, generation: Generation, choice: Choice, index: int, first: bool) -> Json:
        body, prompt = self._body, generation.request.prompt
        if body.max_tokens == 0:
            choice = Choice(index=choice.index, finish_reason=inference_pb2.FINISH_REASON_LENGTH)
        text, entries = choice.text, list(choice.logprobs)
        if body.echo and first:
            text = self._tokenizer.decode_long(prompt) + text
            entries[:0] = (
                Logprobs(token_id=prompt[0]),
                *generation.replies[0].prompt_logprobs,
            )
        made = {**_common(body, generation, choice, index), "text": text, "logprobs": None}
        if body.logprobs is not None:
            logprobs = made["logprobs"] = self._logprobs(entries, index)
            if body.echo and first:
                logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        if body.prompt_logprobs is not None:
            made["prompt_logprobs"] = prompt_logprobs(body, generation, self._tokenizer)
        if body.return_token_ids and first:
            made["prompt_token_ids"] = list(prompt)
        return made

    def _logprobs(self, entries: Sequence[Logprobs], index: int) -> Json:
        spell, offsets, tops = _speller(self._body, self._tokenizer), [], []
        for entry in entries:
            offsets.append(self._offsets[index])
            data = self._tokenizer.bytes_of(entry.token_id)
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in data)  # characters begun
            pairs = [*_best(entry, self._body.logprobs), (entry.token_id, entry.logprob)]
            tops.append({spell(token): max(logprob, LOWEST_LOGPROB) for token, logprob in pairs})
        return {
            "tokens": [spell(entry.token_id) for entry in entries],
            "token_logprobs": [max(entry.logprob, LOWEST_LOGPROB) for entry in entries],
            "top_logprobs": tops,
            "text_offset": offsets,
        }


def _common(body: Sampled, generation: Generation, choice: Choice, index: int) -> Json:
    common = {"index": index, "finish_reason": _FINISH_REASONS.get(choice.finish_reason)}
    common["seed"] = generation.replies[choice.index].request.options.seed
    common |= weight_changes(choice)
    if matched := choice.WhichOneof("matched_stop"):
        common["stop_reason"] = getattr(choice, matched)
    if experts := choice.routed_experts:
        common["routed_experts"] = b64encode(experts).decode()
    return {**common, "token_ids": list(choice.token_ids)} if body.return_token_ids else common


def _speller(body: Sampled, tokenizer: Tokenizer) -> Callable[[int], str]:
    return "token_id:{}".format if body.return_tokens_as_token_ids else tokenizer.spelling


def _best(entry: Logprobs, count: int | None) -> list[tuple[int, float]]:
    """A prompt's entries serve both `echo` and `prompt_logprobs`, which may ask for fewer."""
    return list(zip(entry.top_ids, entry.top_logprobs, strict=True))[:count]


def prompt_logprobs(body: Sampled, generation: Generation, tokenizer: Tokenizer) -> list[Any]:
    """Gives them vLLM's shape. A token has a rank only if it is among the best."""

    def candidate(token: int, logprob: float, rank: int | None) -> tuple[str, Json]:
        fields = {"logprob": max(logprob, LOWEST_LOGPROB), "rank": rank}
        return str(token), {**fields, "decoded_token": tokenizer.spelling(token)}

    def position(entry: Logprobs) -> Json:
        best = enumerate(_best(entry, body.prompt_logprobs), 1)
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
