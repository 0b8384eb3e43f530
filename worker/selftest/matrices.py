"""Cases for the kernels that read a weight matrix."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend, Matrix, Norm, Router, Routing
from paceline.kernels.interface.formats import GELU, SILU, Gate, WeightFormat
from paceline.kernels.interface.weights import Weights
from paceline.worker.config.layers import RoutingSpec
from paceline.worker.parallel.placement import Placement
from paceline.worker.selftest.case import Case, Run, detail_of, ints, noise, norm, take, weights

_HOST = torch.device("cpu")
_TWO_RANKS = Placement(ranks=2)


def embed(rows: int, tokens: int, size: int, kind: WeightFormat) -> Case:
    def prepare(backend: Backend) -> Run:
        table = backend.pack(weights("table", (tokens, size), kind, backend.device))
        ids = ints((-1 - 37 * row for row in range(rows)), backend.device) % tokens
        return lambda part: [backend.embed(table, take(ids, part), 12.0)]

    return Case("embed", f"{tokens} x {size}, {kind.name}", rows, prepare, may_round=True)


def linear(
    rows: int,
    outputs: int,
    inputs: int,
    kind: WeightFormat,
    gate: Gate | None = None,
    biased: bool = False,
) -> Case:
    def prepare(backend: Backend) -> Run:
        held = weights("matrix", (2 * outputs if gated else outputs, inputs), kind, backend.device)
        matrix = backend.pack(held, gate, _bias(held, biased))
        x = noise("x", (rows, inputs), backend.device)
        return lambda part: [backend.linear(take(x, part), matrix)]

    gated = gate is not None
    detail = detail_of(f"{outputs} x {inputs}", _gating(gate), _biasing(biased), kind.name)
    return Case("linear", detail, rows, prepare, may_round=gated or kind.bits < 16)


def linear_heads(rows: int, heads: int, outputs: int, inputs: int, kind: WeightFormat) -> Case:
    def prepare(backend: Backend) -> Run:
        stack = backend.pack(weights("stack", (heads, outputs, inputs), kind, backend.device))
        x = noise("x", (rows, heads * inputs), backend.device)
        return lambda part: [backend.linear_heads(take(x, part), stack)]

    detail = f"{heads} of {outputs} x {inputs}, {kind.name}"
    return Case("linear_heads", detail, rows, prepare, may_round=True)


def head(rows: int, outputs: int, inputs: int, kind: WeightFormat) -> Case:
    """A `linear` whose outputs the ranks share out."""

    def shared_out(backend: Backend) -> Run:
        held = weights("matrix", (outputs, inputs), kind, backend.device)
        shares = [backend.pack(_share(held, share)) for share in _TWO_RANKS.shares(outputs)]
        x = noise("x", (rows, inputs), backend.device)
        return lambda part: [torch.cat([backend.linear(take(x, part), each) for each in shares], 1)]

    whole = linear(rows, outputs, inputs, kind)
    return replace(whole, detail=f"{whole.detail}, the head", shared_out=shared_out)


def add_linear(
    rows: int, outputs: int, inputs: int, kind: WeightFormat, biased: bool = False
) -> Case:
    def prepare(backend: Backend) -> Run:
        device = backend.device
        held = weights("matrix", (outputs, inputs), kind, device)
        matrix = backend.pack(held, None, _bias(held, biased))
        x, residuals = noise("x", (rows, inputs), device), _residuals(rows, outputs, device)
        then = norm((outputs,), device)

        def run(part: range) -> Sequence[Tensor]:
            residual = take(residuals, part)
            add = partial(backend.add_linear, residual, take(x, part), matrix, 0.5)
            return residual, _add_and_norm(backend, add, then, part)

        return run

    detail = detail_of(f"{outputs} x {inputs}", _biasing(biased), kind.name)
    return Case("add_linear", detail, rows, prepare, may_round=True)


def route(
    rows: int, count: int, size: int, spec: RoutingSpec, kind: WeightFormat, halves: bool = False
) -> Case:
    """With `halves` the scorer has two to add, as when a router is stored in fp32."""

    def prepare(backend: Backend) -> Run:
        # On a coarse grid every sum is exact, so no rounding can turn a near tie.
        drawn = weights("scorer", (2 * count if halves else count, size), kind, backend.device)
        coarse = drawn.select(lambda values: (values * 256).round() / 256)
        scorer = backend.pack(coarse, None, _bias(coarse, bool(spec.bias)))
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


def experts(
    rows: int,
    count: int,
    top_k: int,
    inner: int,
    size: int,
    kind: WeightFormat,
    gate: Gate = SILU,
    biased: bool = False,
) -> Case:
    """Runs `add_experts` on one rank, and `experts` with `add_expert_sums` on several."""

    def prepare(backend: Backend, shares: Sequence[range]) -> Run:
        device, then = backend.device, norm((size,), backend.device)
        gate_up = weights("gate and up", (count, 2 * inner, size), kind, device)
        down = weights("down", (count, size, inner), kind, device)

        def pack(held: Weights, share: range, gate: Gate | None) -> Matrix:
            bias = _bias(held, biased)
            own = None if bias is None else take(bias, share)
            return backend.pack(_share(held, share), gate, own)

        stacks = [(pack(gate_up, share, gate), pack(down, share, None)) for share in shares]
        x, residuals = noise("x", (rows, size), device), _residuals(rows, size, device)
        chosen = _routing(rows, count, top_k, device)

        def run(part: range) -> Sequence[Tensor]:
            residual, own = take(residuals, part), take(x, part)
            routing = Routing(take(chosen.experts, part), take(chosen.weights, part))
            if len(stacks) == 1:
                add = partial(backend.add_experts, residual, own, routing, *stacks[0], 0.5)
                return residual, _add_and_norm(backend, add, then, part)
            pairs = zip(shares, stacks, strict=True)
            sums = [backend.experts(own, routing, share.start, *stack) for share, stack in pairs]
            return residual, backend.add_expert_sums(residual, torch.cat(sums), 0.5, then)

        return run

    features = None if gate == SILU else _gating(gate), _biasing(biased), kind.name
    return Case(
        "experts",
        detail_of(f"{top_k} of {count}, {inner} x {size}", *features),
        rows,
        lambda backend: prepare(backend, [range(count)]),
        (lambda backend: prepare(backend, _TWO_RANKS.shares(count))) if count > 1 else None,
        tolerance=1e-2,  # an inner value near a tie may round the other way
        may_round=True,
    )


def _add_and_norm(
    backend: Backend, add: Callable[[Norm | None], Tensor], then: Norm, part: range
) -> Tensor:
    """A step may norm in the same call or in the next, so some single rows take two."""
    return backend.rms_norm(add(None), then) if len(part) == 1 and part.start else add(then)


def _gating(gate: Gate | None) -> str | None:
    return {None: None, SILU: "gated", GELU: "gated by GELU"}.get(gate, "gated and clamped")


def _biasing(biased: bool) -> str | None:
    return "biased" if biased else None


def _bias(held: Weights, biased: bool) -> Tensor | None:
    return noise("bias", held.values.shape[:-1], held.values.device) if biased else None


def _share(held: Weights, share: range) -> Weights:
    return held.select(lambda tensor: tensor[share.start : share.stop])


def _residuals(rows: int, size: int, device: torch.device) -> Tensor:
    """They are small, so that they hide no error in what is added to them."""
    return noise("residual", (rows, size), device, 0.05)


def _routing(rows: int, count: int, top_k: int, device: torch.device) -> Routing:
    """It is skewed, so that some experts get many rows and others few."""
    scores = noise("scores", (rows, count), _HOST) + noise("favourites", (count,), _HOST)
    best, chosen = scores.topk(top_k)
    return Routing(chosen.to(device, torch.int32), best.softmax(1).to(device))
