"""Cases for the kernels that work on each row by itself, with no matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.worker.proof.case import Case, Run
from paceline.worker.proof.inputs import ints, noise, norm, take
from paceline.worker.spec.rope import RopeSpec


def rms_norm(rows: int, size: int) -> Case:
    def prepare(backend: Backend) -> Run:
        x, weight = noise("x", (rows, size), backend.device, 3), norm((size,), backend.device)
        return lambda part: [backend.rms_norm(take(x, part), weight)]

    return Case("rms_norm", f"{size} wide", rows, prepare, may_round=True)


def norm_heads(rows: int, heads: int, size: int) -> Case:
    def prepare(backend: Backend) -> Run:
        x = noise("x", (rows, heads * size), backend.device, 3)
        weight = norm((heads, size), backend.device)

        def run(part: range) -> Sequence[Tensor]:
            backend.norm_heads(own := take(x, part), 0, weight)
            return [own]

        return run

    return Case("norm_heads", f"{heads} x {size}", rows, prepare)


def gate(rows: int, size: int, gates_per_row: int, silu: bool = False) -> Case:
    def prepare(backend: Backend) -> Run:
        x = noise("x", (rows, size), backend.device)
        gates = noise("gates", (rows, gates_per_row), backend.device, 2)

        def run(part: range) -> Sequence[Tensor]:
            backend.gate(own := take(x, part), take(gates, part), silu=silu)
            return [own]

        return run

    detail = f"{gates_per_row} on {size}, {'silu' if silu else 'sigmoid'}"
    return Case("gate", detail, rows, prepare)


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
