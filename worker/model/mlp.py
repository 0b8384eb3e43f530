"""The feed-forward half of a layer: one gated MLP, or experts spread over the ranks."""

from typing import Protocol

from torch import Tensor

from paceline.worker.model.batch import SharedRows
from paceline.worker.model.load_context import LoadContext
from paceline.worker.spec.model import DenseMlp, ExpertMlp


class Mlp(Protocol):
    def add_to(self, residual: Tensor, x: Tensor, shared: SharedRows) -> Tensor | None:
        """Adds the result for this rank's rows. Returns the experts that all the rows chose."""


class Dense:
    def __init__(self, load: LoadContext, prefix: str, mlp: DenseMlp, gate: str = "") -> None:
        hidden, inner = load.config.hidden_size, mlp.inner_size
        self._backend = load.backend
        self._scale = load.config.residual_scale
        self._gate_up = load.checkpoint.matrix(
            {prefix + mlp.gate: inner, prefix + mlp.up: inner}, hidden, gated=True
        )
        self._down = load.checkpoint.matrix({prefix + mlp.down: hidden}, inner)
        self._gate = load.checkpoint.router(prefix + gate, 1, hidden) if gate else None

    def add_to(self, residual: Tensor, x: Tensor, shared: SharedRows) -> None:
        inner = self._backend.linear(x, self._gate_up)
        if self._gate:
            self._backend.gate(inner, self._backend.linear(x, self._gate))
        self._backend.add_linear(residual, inner, self._down, self._scale)


class Experts:
    def __init__(self, load: LoadContext, prefix: str, mlp: ExpertMlp) -> None:
        hidden, inner, checkpoint = load.config.hidden_size, mlp.inner_size, load.checkpoint
        self._backend, self._group = load.backend, load.group
        self._scale = load.config.residual_scale
        self._top_k, self._renormalise = mlp.top_k, mlp.renormalise
        own = self._own = load.group.share(mlp.experts, load.group.rank)
        router = checkpoint.first_of([prefix + name for name in mlp.routers])
        self._router = checkpoint.router(router, mlp.experts, hidden)
        gate_up, down = (prefix + name for name in mlp.stacked)
        separate = [prefix + name for name in mlp.separate]
        if checkpoint.first_of([gate_up, separate[0].format(0)]) == gate_up:
            self._gate_up = checkpoint.part(
                gate_up, (mlp.experts, 2 * inner, hidden), own, gated=True
            )
            self._down = checkpoint.part(down, (mlp.experts, hidden, inner), own)
        else:
            self._gate_up = checkpoint.stack(separate[:2], (mlp.experts, inner, hidden), own)
            self._down = checkpoint.stack(separate[2:], (mlp.experts, hidden, inner), own)
        self._shared = None
        if mlp.shared_size:
            names = (f"mlp.shared_expert.{part}_proj.weight" for part in ("gate", "up", "down"))
            shared = DenseMlp(mlp.shared_size, *names)
            self._shared = Dense(load, prefix, shared, "mlp.shared_expert_gate.weight")

    def add_to(self, residual: Tensor, x: Tensor, shared: SharedRows) -> Tensor:
        backend, exchanges = self._backend, self._group.joined
        if exchanges:
            backend.flush()
        rows = self._group.share_rows(x, shared.counts)
        # Routing is row-invariant, so every rank repeats it and it need not be sent.
        routing = backend.route(rows, self._router, self._top_k, shared.padding, self._renormalise)
        sums = backend.experts(rows, routing, self._own.start, self._gate_up, self._down)
        if exchanges:
            backend.flush()
        backend.add_expert_sums(residual, self._group.return_rows(sums, shared.counts), self._scale)
        if self._shared:
            self._shared.add_to(residual, x, shared)
        return routing.experts


def make_mlp(load: LoadContext, prefix: str) -> Mlp:
    mlp = load.config.mlp
    return Dense(load, prefix, mlp) if isinstance(mlp, DenseMlp) else Experts(load, prefix, mlp)
