"""Gathers a step's rows that need more than their argmax, and runs the kernels once for all."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from paceline.kernels.interface.backend import Adjustments, Backend, Sampling
from paceline.kernels.interface.transfers import Array
from paceline.proto.inference_pb2 import GenerateRequest, Logprobs

_NO_EDITS = np.zeros(0, np.int32), np.zeros((0, 3), np.float32)


def _ints(values: Sequence[int]) -> Array:
    return np.array(values, np.int32)


class SampledRows:
    """The rows that have a temperature, penalties or a mask."""

    def __init__(self) -> None:
        self._rows: list[int] = []
        self._edits: list[tuple[Array, Array]] = []
        self._masks: list[Array] = []
        self._mask_index: dict[int, int] = {}  # by identity, so that a shared mask is sent once
        self._mask_of: list[int] = []
        self._parameters: list[tuple[float, float, float]] = []
        self._top_k: list[int] = []
        self._keys: list[int] = []
        self._adjusted: Tensor | None = None

    def add(
        self,
        row: int,
        options: GenerateRequest,
        key: int,
        edits: tuple[Array, Array] | None,
        mask: Array | None,
    ) -> None:
        if mask is not None and id(mask) not in self._mask_index:
            self._mask_index[id(mask)] = len(self._masks)
            self._masks.append(mask)
        self._rows.append(row)
        self._edits.append(edits or _NO_EDITS)
        self._mask_of.append(-1 if mask is None else self._mask_index[id(mask)])
        self._parameters.append((options.temperature, options.top_p, options.min_p))
        self._top_k.append(options.top_k)
        self._keys.append(key)

    def pick(self, backend: Backend, logits: Tensor, best: Tensor) -> Tensor:
        """`best`, each row's raw argmax, with these rows' picks in its place."""
        if not self._rows:
            return best
        ids, terms = zip(*self._edits, strict=True)
        *changes, parameters, top_k, keys = backend.upload(
            [
                _ints(self._rows),
                np.cumsum([0, *map(len, ids)], dtype=np.int32),
                np.concatenate(ids),
                np.concatenate(terms),
                _ints(self._mask_of),
                np.array(self._masks, np.uint32, ndmin=2).view(np.int32),
                np.array(self._parameters, np.float32),
                _ints(self._top_k),
                np.array(self._keys, np.int64),
            ]
        )
        adjustments = Adjustments(*changes)
        self._adjusted = backend.adjust(logits, adjustments)
        picks = backend.sample(self._adjusted, Sampling(parameters, top_k, keys))
        # A mask must not hide that a row is broken.
        broken = best[adjustments.rows] < 0
        return best.index_put((adjustments.rows,), picks.masked_fill(broken, -1))

    def adjusted_rows(self) -> dict[int, Tensor]:
        """By row, the logits that `pick` gave the sampler."""
        return {} if self._adjusted is None else dict(zip(self._rows, self._adjusted, strict=True))


class ScoredRows:
    """The rows whose logprobs were asked for."""

    def __init__(self) -> None:
        self._indices: dict[int, int] = {}
        self._top = 0
        self._known_rows: list[int] = []
        self._known_tokens: list[int] = []
        self._processed_by: dict[int, GenerateRequest] = {}

    def add(
        self,
        rows: range,
        top: int,
        known: Sequence[int] = (),
        processed_by: GenerateRequest | None = None,
    ) -> None:
        """`known` holds the tokens to score, if they are not the rows' picks."""
        if processed_by is not None:
            self._processed_by |= dict.fromkeys(rows, processed_by)
        for row in rows:
            self._indices[row] = len(self._indices)
        self._top = max(self._top, top)
        self._known_rows += rows[: len(known)]
        self._known_tokens += known

    def process(
        self, backend: Backend, logits: Tensor, picks: Tensor, sampled: SampledRows
    ) -> None:
        """Overwrites the rows that asked for it: a step has no memory for one more copy."""
        if not self._processed_by:
            return
        adjusted, known = sampled.adjusted_rows(), set(self._known_rows)
        for row, options in self._processed_by.items():
            drawn = None if row in known else picks[row : row + 1]
            logits[row] = backend.processed_logits(adjusted.get(row, logits[row]), options, drawn)

    def score(self, backend: Backend, logits: Tensor, picks: Tensor) -> tuple[Tensor, ...]:
        if not self._indices:
            return ()
        arrays = [_ints(list(self._indices)), _ints(self._known_rows), _ints(self._known_tokens)]
        rows, known_rows, known_tokens = backend.upload(arrays)
        tokens = picks.index_put((known_rows,), known_tokens)
        return backend.logprobs(logits, rows, tokens, self._top)

    def read(self, scores: Sequence[Array], row: int, token: int, top: int) -> Logprobs:
        ids, values = (each[self._indices[row]].tolist() for each in scores)
        if row in self._processed_by:
            top = sum(value > -np.inf for value in values[1 : top + 1])
        return Logprobs(
            token_id=token, logprob=values[0], top_ids=ids[:top], top_logprobs=values[1 : top + 1]
        )
