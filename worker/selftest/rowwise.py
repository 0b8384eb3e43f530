"""Cases for the kernels that work on each row by itself, with no matrix, sampling among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Adjustments, Backend, Sampling
from paceline.kernels.interface.noise import noise_key
from paceline.worker.config.rope import RopeSpec
from paceline.worker.config.slices import scaled
from paceline.worker.selftest.case import (
    Case,
    Run,
    by_columns,
    in_turn,
    ints,
    noise,
    norm,
    take,
    take_columns,
)

# Temperature, top-p and min-p, then top-k.
_SETTINGS = (
    ((1.0, 0.9, 0.0), 0),
    ((0.7, 0.8, 0.0), 20),
    ((1.0, 1.0, 0.0), 0),
    ((0.0, 1.0, 0.0), 0),
    ((1.5, 1.0, 0.05), 0),
    ((2.0, 1.0, 0.0), 50),
)
_EDITS, _TOP, _MASK = 3, 5, 0x6B3D_E9A7

_OnLogits = Callable[[Backend, Tensor, range], Sequence[Tensor]]
"""It is given a part's logits, and which rows of the batch they are."""


def rms_norm(rows: int, size: int) -> Case:
    def prepare(backend: Backend) -> Run:
        x, weight = noise("x", (rows, size), backend.device, 3), norm((size,), backend.device)
        return lambda part: [backend.rms_norm(take(x, part), weight)]

    return Case("rms_norm", f"{size} wide", rows, prepare, may_round=True)


def norm_heads(rows: int, counts: Sequence[int], size: int) -> Case:
    """Each member of a home has one of the `counts` of heads."""
    heads = sum(counts)

    def prepare(backend: Backend, share: range = range(heads)) -> Run:
        x = take_columns(noise("x", (rows, heads * size), backend.device, 3), scaled(share, size))
        whole = norm((heads, size), backend.device)
        weight = replace(whole, weight=take(whole.weight, share))

        def run(part: range) -> Sequence[Tensor]:
            backend.norm_heads(own := take(x, part), 0, weight)
            return [own]

        return run

    whole = Case("norm_heads", f"{heads} x {size}", rows, prepare)
    return by_columns(whole, prepare, in_turn(counts))


def gate(rows: int, widths: Sequence[int], *, one_a_row: bool = False, silu: bool = False) -> Case:
    """Each member of a home has one of the `widths`."""
    size = sum(widths)

    def prepare(backend: Backend, share: range = range(size)) -> Run:
        x = take_columns(noise("x", (rows, size), backend.device), share)
        gates = noise("gates", (rows, size), backend.device, 2)
        gates = take_columns(gates, range(1) if one_a_row else share)

        def run(part: range) -> Sequence[Tensor]:
            backend.gate(own := take(x, part), take(gates, part), silu=silu)
            return [own]

        return run

    detail = f"{1 if one_a_row else size} on {size}, {'silu' if silu else 'sigmoid'}"
    return by_columns(Case("gate", detail, rows, prepare), prepare, in_turn(widths))


def soft_cap(rows: int, size: int, limit: float) -> Case:
    def prepare(backend: Backend) -> Run:
        x = noise("x", (rows, size), backend.device, limit)

        def run(part: range) -> Sequence[Tensor]:
            backend.soft_cap(own := take(x, part), limit)
            return [own]

        return run

    return Case("soft_cap", f"{size} wide", rows, prepare)


def rotation(rows: int, context: int, spec: RopeSpec) -> Case:
    def prepare(backend: Backend) -> Run:
        frequencies = torch.tensor(spec.frequencies, device=backend.device)
        positions = ints(((-1 - 997 * row) % context for row in range(rows)), backend.device)
        return lambda part: [backend.rotation(take(positions, part), frequencies)]

    return Case("rotation", f"{len(spec.frequencies)} pairs, context {context}", rows, prepare)


def sampling(rows: int, vocabulary: int) -> list[Case]:
    def case(kernel: str, run: _OnLogits) -> Case:
        def prepare(backend: Backend) -> Run:
            logits = noise("logits", (rows, vocabulary), backend.device, 3)
            return lambda part: run(backend, take(logits, part), part)

        return Case(kernel, f"{vocabulary} tokens", rows, prepare)

    kernels = {"argmax": _argmax, "adjust": _adjust, "sample": _sample, "logprobs": _logprobs}
    return [case(kernel, run) for kernel, run in kernels.items()]


@dataclass
class _Filters:
    temperature: float
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0


def processed_logits(vocabulary: int) -> Case:
    """Top-p cuts among few tokens here, so that no rounding puts one on its other side."""
    filters = _Filters(0.7, top_p=0.8, top_k=20), _Filters(1.0), _Filters(2.0, top_k=50)

    def prepare(backend: Backend) -> Run:
        logits = noise("logits", (len(filters), vocabulary), backend.device, 3)
        return lambda part: [
            torch.stack([backend.processed_logits(logits[row], filters[row], None) for row in part])
        ]

    return Case("processed_logits", f"{vocabulary} tokens", len(filters), prepare)


def _argmax(backend: Backend, logits: Tensor, part: range) -> Sequence[Tensor]:
    return [backend.argmax(logits)]


def _adjust(backend: Backend, logits: Tensor, part: range) -> Sequence[Tensor]:
    device, (count, size) = backend.device, logits.shape
    edits = [(row + edit) % size for row in part for edit in range(min(_EDITS, size))]
    adjustments = Adjustments(
        rows=ints(range(count), device),
        edit_starts=ints(range(0, len(edits) + 1, len(edits) // count), device),
        edit_ids=ints(edits, device),
        edit_terms=torch.tensor([[2.0, 1.3, 0.5]] * len(edits), device=device),
        mask_of=ints((row % 2 - 1 for row in part), device),
        masks=ints([_MASK] * -(-size // 32), device).view(1, -1),
    )
    return [backend.adjust(logits, adjustments)]


def _sample(backend: Backend, logits: Tensor, part: range) -> Sequence[Tensor]:
    parameters, top_k = zip(*(_SETTINGS[row % len(_SETTINGS)] for row in part), strict=True)
    sampling = Sampling(
        torch.tensor(parameters, device=backend.device),
        ints(top_k, backend.device),
        torch.tensor([noise_key(0, row) for row in part], device=backend.device),
    )
    return [backend.sample(logits, sampling)]


def _logprobs(backend: Backend, logits: Tensor, part: range) -> Sequence[Tensor]:
    device, (count, size) = backend.device, logits.shape
    tokens = ints((row % size for row in part), device)
    return backend.logprobs(logits, ints(range(count), device), tokens, min(_TOP, size))
