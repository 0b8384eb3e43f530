"""Cases for the kernels that read a weight matrix.

A list of sizes has one for each member of a home, which holds so much of the matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend, Matrix, Norm, Router
from paceline.kernels.interface.formats import GELU, SILU, Gate, WeightFormat
from paceline.kernels.interface.weights import Weights
from paceline.worker.config.layers import RoutingSpec
from paceline.worker.config.slices import even_shares, scaled
from paceline.worker.selftest.case import (
    Case,
    Run,
    by_columns,
    detail_of,
    in_slices,
    in_turn,
    ints,
    noise,
    norm,
    take,
    take_columns,
    weights,
)

Addition = Callable[[Tensor, Norm | None], Tensor]
"""It is one of the backend's `add_` methods, which still lacks its residual and its norm."""


def embed(rows: int, tokens: int, size: int, kind: WeightFormat) -> Case:
    def prepare(backend: Backend) -> Run:
        table = backend.pack(weights("table", (tokens, size), kind, backend.device))
        ids = ints((-1 - 37 * row for row in range(rows)), backend.device) % tokens
        return lambda part: [backend.embed(table, take(ids, part), 12.0)]

    return Case("embed", f"{tokens} x {size}, {kind.name}", rows, prepare, may_round=True)


def linear(
    rows: int,
    widths: Sequence[int],
    inputs: int,
    kind: WeightFormat,
    gate: Gate | None = None,
    biased: bool = False,
) -> Case:
    outputs = sum(widths)

    def prepare(backend: Backend, own: range = range(outputs)) -> Run:
        held = weights("matrix", (2 * outputs if gate else outputs, inputs), kind, backend.device)
        matrix = pack_columns(backend, held, own, gate, biased)
        x = noise("x", (rows, inputs), backend.device)
        return lambda part: [backend.linear(take(x, part), matrix)]

    detail = detail_of(f"{outputs} x {inputs}", gating(gate), biasing(biased), kind.name)
    whole = Case("linear", detail, rows, prepare, may_round=gate is not None or kind.bits < 16)
    return by_columns(whole, prepare, in_turn(widths))


def linear_heads(
    rows: int, counts: Sequence[int], outputs: int, inputs: int, kind: WeightFormat
) -> Case:
    heads = sum(counts)

    def prepare(backend: Backend, own: range = range(heads)) -> Run:
        held = weights("stack", (heads, outputs, inputs), kind, backend.device)
        stack = backend.pack(held.select(lambda tensor: take(tensor, own)))
        x = take_columns(noise("x", (rows, heads * inputs), backend.device), scaled(own, inputs))
        return lambda part: [backend.linear_heads(take(x, part), stack)]

    detail = f"{heads} of {outputs} x {inputs}, {kind.name}"
    whole = Case("linear_heads", detail, rows, prepare, may_round=True)
    return by_columns(whole, prepare, in_turn(counts))


def head(rows: int, outputs: int, inputs: int, kind: WeightFormat) -> Case:
    """A `linear` whose outputs the ranks share out in every layout."""
    whole = linear(rows, [outputs], inputs, kind)
    halves = linear(rows, list(map(len, even_shares(outputs, 2))), inputs, kind)
    layouts = {"on two ranks than on one": halves.prepare}
    return replace(whole, detail=f"{whole.detail}, the head", layouts=layouts)


def add_linear(
    rows: int, widths: Sequence[int], inputs: int, kind: WeightFormat, biased: bool = False
) -> Case:
    outputs = sum(widths)

    def prepare(backend: Backend, shares: Sequence[range] = (range(outputs),)) -> Run:
        held = weights("matrix", (outputs, inputs), kind, backend.device)
        slices = {own: pack_columns(backend, held, own, None, biased) for own in shares}
        x = noise("x", (rows, inputs), backend.device)

        def addition(part: range, own: range) -> Addition:
            rows = take(x, part)
            return lambda residual, then: backend.add_linear(residual, rows, slices[own], 0.5, then)

        return adding(backend, rows, shares, addition)

    detail = detail_of(f"{outputs} x {inputs}", biasing(biased), kind.name)
    whole = Case("add_linear", detail, rows, prepare, may_round=True)
    shares = in_turn(widths)
    return in_slices(whole, lambda backend: prepare(backend, shares), shares)


def route(
    rows: int, count: int, size: int, spec: RoutingSpec, kind: WeightFormat, halves: bool = False
) -> Case:
    """With `halves` the scorer has two to add, as when a router is stored in fp32."""

    def prepare(backend: Backend) -> Run:
        # On a coarse grid every sum is exact, so no rounding can turn a near tie.
        drawn = weights("scorer", (2 * count if halves else count, size), kind, backend.device)
        coarse = drawn.select(lambda values: (values * 256).round() / 256)
        scorer = backend.pack(coarse, None, bias_for(coarse, bool(spec.bias)))
        bias = noise("choice", (count,), backend.device, 0.1) if spec.choice_bias else None
        is_scaled = spec.scale != 1 or spec.expert_scales
        scales = norm((count,), backend.device).weight if is_scaled else None
        rule = spec.top_k, spec.renormalise, bias, spec.groups, spec.kept_groups, scales
        router = Router(scorer, count, *rule)
        x = (noise("x", (rows, size), backend.device) * 4).round() / 4

        def run(part: range) -> Sequence[Tensor]:
            # A small step is captured, and so says which of its rows are padding.
            padding = ints([0] * len(part), backend.device) if len(part) < rows else None
            routing = backend.route(take(x, part), router, padding)
            return routing.experts, routing.weights

        return run

    detail = detail_of(
        f"{spec.top_k} of {count}",
        "by sigmoid" if spec.choice_bias else None,
        f"{spec.kept_groups} of {spec.groups} groups" if spec.groups > 1 else None,
        f"{size} wide",
        f"{kind.name} twice" if halves else kind.name,
    )
    return Case("route", detail, rows, prepare)


def adding(
    backend: Backend,
    rows: int,
    shares: Sequence[range],
    addition: Callable[[range, range], Addition],
) -> Run:
    """Gives the residual and its norm, after `addition(rows, columns)` for each share."""
    size, device = shares[-1].stop, backend.device
    # The residuals are small, so that they hide no error in what is added to them.
    residuals, then = noise("residual", (rows, size), device, 0.05), norm((size,), device)

    def run(part: range) -> Sequence[Tensor]:
        residual = take(residuals, part)
        if len(shares) > 1:
            sums = [addition(part, own)(take_columns(residual, own), None) for own in shares]
            residual = torch.cat(sums, 1)
        elif len(part) > 1 or not part.start:
            return residual, addition(part, shares[0])(residual, then)
        else:  # A step may norm in the same call or in the next, so some single rows take two.
            addition(part, shares[0])(residual, None)
        return residual, backend.rms_norm(residual, then)

    return run


def pack_columns(
    backend: Backend, held: Weights, own: range, gate: Gate | None, biased: bool
) -> Matrix:
    """Packs some outputs of a matrix or of a stack. With a gate, both its halves are cut alike."""
    bias, axis, lines = bias_for(held, biased), len(held.values.shape) - 2, held.shape[1]
    runs = [own, range(own.start + lines // 2, own.stop + lines // 2)] if gate else [own]

    def cut(tensor: Tensor) -> Tensor:
        return torch.cat([tensor.narrow(axis, run.start, len(run)) for run in runs], axis)

    if sum(map(len, runs)) < lines:
        held, bias = held.select(cut), None if bias is None else cut(bias)
    return backend.pack(held, gate, bias)


def gating(gate: Gate | None) -> str | None:
    return {None: None, SILU: "gated", GELU: "gated by GELU"}.get(gate, "gated and clamped")


def biasing(biased: bool) -> str | None:
    return "biased" if biased else None


def bias_for(held: Weights, biased: bool) -> Tensor | None:
    return noise("bias", held.values.shape[:-1], held.values.device) if biased else None
