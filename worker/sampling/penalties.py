"""A sequence's logit bias and penalties, as edits to the few tokens that they touch."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from paceline.kernels.interface.transfers import Array
from paceline.proto.control_pb2 import Model
from paceline.proto.inference_pb2 import GenerateRequest

_ENTRY = np.dtype([("id", "i4"), ("bias", "f4"), ("seen", "?"), ("replied", "f4")])


def has_penalties(options: GenerateRequest) -> bool:
    return bool(options.logit_bias) or _counts_tokens(options)


def _counts_tokens(options: GenerateRequest) -> bool:
    additive = options.presence_penalty or options.frequency_penalty
    return bool(additive) or options.repetition_penalty != 1


class Penalties:
    """Keeps an entry for each token that has a bias or has been seen."""

    def __init__(self, model: Model, options: GenerateRequest, prompt: Sequence[int]) -> None:
        self._repetition = np.float32(options.repetition_penalty)
        self._presence = np.float32(options.presence_penalty)
        self._frequency = np.float32(options.frequency_penalty)
        self._counts = _counts_tokens(options)
        self._call_open, self._call_enders, self._in_call = -1, frozenset[int](), False
        if options.penalize_since_tool_call and model.HasField("tool_call"):
            call = model.tool_call
            self._call_open = call.open
            self._call_enders = frozenset([call.close] if call.HasField("close") else model.eos_ids)
        start = max((i + 1 for i, token in enumerate(prompt) if self._ends_call(token)), default=0)
        seen = set(prompt[start:] if self._repetition != 1 else ())
        bias = dict(options.logit_bias)
        touched = seen.union(bias)
        entries = [(token, bias.get(token, 0), token in seen, 0) for token in touched]
        self._entries = np.array(entries, _ENTRY)  # may have spare room at the end
        self._index = {token: index for index, token in enumerate(touched)}
        self._only_lowers = (
            self._repetition >= 1
            and min(self._presence, self._frequency) >= 0
            and max(bias.values(), default=0) <= 0
        )

    def with_draft(self, token: int) -> Self:
        """Returns the penalties of the row after `token`, and leaves these as they are."""
        after = copy.copy(self)
        after._entries, after._index = self._entries.copy(), self._index.copy()
        after.advance(token)
        return after

    def advance(self, token: int) -> None:
        if self._ends_call(token):
            self._entries["seen"], self._entries["replied"] = False, 0
        elif self._counts:
            index = self._index.setdefault(token, len(self._index))
            if index == len(self._entries):
                self._entries = np.concatenate([self._entries, np.zeros(index + 16, _ENTRY)])
            _, bias, _, replied = self._entries[index].item()
            self._entries[index] = token, bias, True, replied + 1

    def spare(self, best: int) -> bool:
        """Says whether the raw argmax `best` is sure to stay the argmax."""
        return bool(self._only_lowers) and best not in self._index

    def edits(self) -> tuple[Array, Array]:
        """Returns the ids and their terms, as `Adjustments` takes them."""
        entries = self._entries[: len(self._index)]
        terms = np.empty((len(entries), 3), np.float32)
        terms[:, 0] = entries["bias"]
        terms[:, 1] = np.where(entries["seen"], self._repetition, 1)
        replied = entries["replied"]
        terms[:, 2] = self._frequency * replied + self._presence * np.minimum(replied, 1)
        return entries["id"].copy(), terms

    def _ends_call(self, token: int) -> bool:
        ends = self._in_call and token in self._call_enders
        self._in_call = token == self._call_open or (self._in_call and not ends)
        return ends
