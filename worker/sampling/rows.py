"""Gathers the rows that need more than their argmax, so that the kernels run once in a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from paceline.kernels.interface.backend import Adjustments, Backend, Sampling
from paceline.kernels.interface.transfers import Array
from paceline.proto.inference_pb2 import GenerateRequest, Logprobs
from paceline.worker.sampling.rule import NOT_FINITE, Sampled

NO_LEGAL_TOKEN = "no token is legal here: the grammar, min_tokens and the stop ids rule out all"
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

    def sample(self, backend: Backend, logits: Tensor, best: Tensor) -> Tensor:
        """Returns `best`, each row's raw argmax, with these rows' samples in its place."""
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
        tokens = backend.sample(self._adjusted, Sampling(parameters, top_k, keys))
        # A mask must not hide that a row is broken.
        broken = best[adjustments.rows] < 0
        return best.index_put((adjustments.rows,), tokens.masked_fill(broken, -1))

    def adjusted_rows(self) -> dict[int, Tensor]:
        """Returns the logits that each row was sampled from."""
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
        """`known` holds the tokens to score, if they are not the rows' samples."""
        if processed_by is not None:
            self._processed_by |= dict.fromkeys(rows, processed_by)
        for row in rows:
            self._indices[row] = len(self._indices)
        self._top = max(self._top, top)
        self._known_rows += rows[: len(known)]
        self._known_tokens += known

    def process(
        self, backend: Backend, logits: Tensor, samples: Tensor, sampled: SampledRows
    ) -> None:
        """Processes the logits of rows that asked for it, in place, as a copy would not fit."""
        if not self._processed_by:
            return
        adjusted, known = sampled.adjusted_rows(), set(self._known_rows)
        for row, options in self._processed_by.items():
            drawn = None if row in known else samples[row : row + 1]
            logits[row] = backend.processed_logits(adjusted.get(row, logits[row]), options, drawn)

    def score(self, backend: Backend, logits: Tensor, samples: Tensor) -> tuple[Tensor, ...]:
        if not self._indices:
            return ()
        arrays = [_ints(list(self._indices)), _ints(self._known_rows), _ints(self._known_tokens)]
        rows, known_rows, known_tokens = backend.upload(arrays)
        tokens = samples.index_put((known_rows,), known_tokens)
        return backend.logprobs(logits, rows, tokens, self._top)

    def read(self, scores: Sequence[Array], row: int, token: int, top: int) -> Logprobs:
        """Reads a row of what `score` gave: the token's logprob, then the likeliest tokens'."""
        ids, values = (each[self._indices[row]].tolist() for each in scores)
        if row in self._processed_by:
            top = len([value for value in values[1 : top + 1] if value > -np.inf])
        return Logprobs(
            token_id=token, logprob=values[0], top_ids=ids[:top], top_logprobs=values[1 : top + 1]
        )


@dataclass(slots=True)
class StepRows:
    """What the slots ask of one step's logits."""

    known_best: list[int] | None  # each row's raw argmax, unless the device is still busy
    sampled: SampledRows = field(default_factory=SampledRows)
    scored: ScoredRows = field(default_factory=ScoredRows)


@dataclass(slots=True)
class Samples:
    """What the device answered for one step's rows."""

    best: list[int]  # each row's raw argmax, or -1 if its logits are not finite
    tokens: list[int]  # each row's sample, or -1 if it has none
    scored: ScoredRows
    scores: Sequence[Array]

    def logprobs(self, first: int, tokens: Sequence[int], top: int) -> list[Logprobs]:
        """Reads a row for each token, from `first` on."""
        rows = enumerate(tokens, first)
        return [self.scored.read(self.scores, row, token, top) for row, token in rows]

    def failed_at(self, row: int, tokens: list[int]) -> Sampled:
        """Ends a reply, after `tokens`, at a row that has no sample."""
        if self.best[row] < 0:
            return Sampled(tokens, NOT_FINITE)
        return Sampled(tokens, NO_LEGAL_TOKEN, dead_end=True)
