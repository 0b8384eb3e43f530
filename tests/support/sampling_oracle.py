"""Samples one row from the whole history with no state, batch or short cut.

It is never used for serving. The tests hold the text sampler to it.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from paceline.common.grammars import GrammarCompiler
from paceline.kernels.interface.backend import Sampling
from paceline.kernels.interface.noise import noise_key
from paceline.kernels.reference.backend import ReferenceBackend
from paceline.proto.control_pb2 import Model
from paceline.proto.wire_pb2 import (
    THINKING_AHEAD,
    THINKING_CLOSED,
    THINKING_OPEN,
    THINKING_UNSPECIFIED,
    SamplingParameters,
)


class Oracle:
    def __init__(self, model: Model) -> None:
        self._model, self._compile = model, cache(GrammarCompiler(model).compile)

    def sample(self, logits: Tensor, parameters: SamplingParameters, tokens: Sequence[int]) -> int:
        """Returns -1 if no token is legal."""
        options = parameters.options
        logits = self._penalise(logits.clone(), parameters, tokens)
        logits[~self._legal(parameters, list(tokens[parameters.prompt_length :]))] = -torch.inf
        if allowed := list(options.allowed_token_ids):
            logits[~torch.isin(torch.arange(len(logits)), torch.tensor(allowed))] = -torch.inf
        reply = list(tokens[parameters.prompt_length :])
        for *start, last in (word.ids for word in parameters.bad_words):
            if not start or reply[-len(start) :] == start:
                logits[last] = -torch.inf
        sampling = Sampling(
            torch.tensor([[options.temperature, options.top_p, options.min_p]]),
            torch.tensor([options.top_k]),
            torch.tensor([noise_key(options.seed, len(tokens))]),
        )
        return int(ReferenceBackend().sample(logits[None], sampling))

    def _penalise(
        self, logits: Tensor, parameters: SamplingParameters, tokens: Sequence[int]
    ) -> Tensor:
        options = parameters.options
        start = self._end_of_last_call(tokens) if options.penalize_since_tool_call else 0
        bias = dict(options.logit_bias)
        logits[list(bias)] += torch.tensor(list(bias.values()))
        repetition = torch.tensor(options.repetition_penalty)
        seen = list(set(tokens[start:]))
        old = logits[seen]
        logits[seen] = torch.where(old > 0, old / repetition, old * repetition)
        counts = Counter(tokens[max(start, parameters.prompt_length) :])
        frequency = torch.tensor(options.frequency_penalty) * torch.tensor(list(counts.values()))
        logits[list(counts)] -= frequency + options.presence_penalty
        return logits

    def _end_of_last_call(self, tokens: Sequence[int]) -> int:
        call = self._model.tool_call
        enders = [call.close] if call.HasField("close") else self._model.eos_ids
        end, opened = 0, False
        for index, token in enumerate(tokens):
            if self._model.HasField("tool_call") and token == call.open:
                opened = True
            elif opened and token in enders:
                end, opened = index + 1, False
        return end

    def _legal(self, parameters: SamplingParameters, reply: list[int]) -> Tensor:
        model, options = self._model, parameters.options
        opener, closer, call = model.thinking.open, model.thinking.close, model.tool_call.open
        shaped = bool(parameters.grammar or options.require_tool_call)
        shaped = shaped and not parameters.call_openers
        enders = [*model.eos_ids, *options.stop_token_ids]
        thinking, (gap, rest) = parameters.thinking, _gap(parameters, reply, not shaped)
        if thinking == THINKING_OPEN:
            rest = reply
        elif thinking == THINKING_AHEAD and rest[:1] == [opener]:
            thinking, rest = THINKING_OPEN, rest[1:]
        elif thinking == THINKING_AHEAD and rest:
            thinking = THINKING_CLOSED if shaped else THINKING_UNSPECIFIED
        ends = [closer, call] if parameters.grammar_has_calls else [closer]
        if thinking == THINKING_OPEN and (found := [rest.index(t) for t in ends if t in rest]):
            closes = rest[min(found)] == closer
            rest, head = rest[min(found) + closes :], parameters.answer_head[:] * closes
            if len(rest) < len(head):
                return torch.arange(model.vocab_size) == head[len(rest)]
            gap, rest = _gap(parameters, rest[len(head) :], closes)
            thinking = THINKING_CLOSED
        if thinking != THINKING_OPEN and (start := _first_call(parameters, rest)) is not None:
            thinking, shaped, rest = THINKING_CLOSED, True, rest[start:]

        ids = torch.arange(model.vocab_size)
        legal = ids >= 0
        if thinking == THINKING_OPEN:
            budget = options.thinking_token_budget
            if options.HasField("thinking_token_budget") and len(rest) >= budget:
                return ids == closer
            if shaped:
                legal[enders] = False
        elif options.require_tool_call and not rest:
            legal, enders = ids == call, []
        elif parameters.grammar and shaped:
            matcher = self._compile(parameters.grammar).deep_copy()
            matcher.consume_tokens(rest[options.require_tool_call :])
            legal = torch.from_numpy(np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0)
        if gap and not rest:
            legal[list(parameters.newline_ids)] = True
        if thinking == THINKING_AHEAD:
            legal[opener] = True
        if thinking == THINKING_CLOSED and model.HasField("thinking"):
            legal[[opener, closer]] = False
        if len(reply) < options.min_tokens:
            legal[enders] = False
        return legal


def _gap(parameters: SamplingParameters, tokens: list[int], allowed: bool) -> tuple[int, list[int]]:
    """Returns how many more newlines may precede an answer, and the tokens after those that did."""
    room = 2 if allowed else 0
    while room and tokens and tokens[0] in parameters.newline_ids:
        room, tokens = room - 1, tokens[1:]
    return room, tokens


def _first_call(parameters: SamplingParameters, answer: list[int]) -> int | None:
    starts = (
        start
        for opener in parameters.call_openers
        for start in range(1 if opener.leading else len(answer))
        if answer[start : start + len(opener.tokens)] == list(opener.tokens)
    )
    return min(starts, default=None)
