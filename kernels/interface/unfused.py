"""For a backend whose launches are too cheap to be worth joining."""

from torch import Tensor

from paceline.kernels.interface.backend import Matrix, Norm, Routing


class Unfused:
    """Makes the joined operations of a Backend from the plain ones."""

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        raise NotImplementedError

    def experts(
        self, x: Tensor, routing: Routing, first: int, gate_up: Matrix, down: Matrix
    ) -> Tensor:
        raise NotImplementedError

    def add_expert_sums(
        self, residual: Tensor, sums: Tensor, scale: float, then: Norm | None = None
    ) -> Tensor:
        raise NotImplementedError

    def add_experts(
        self,
        residual: Tensor,
        x: Tensor,
        routing: Routing,
        gate_up: Matrix,
        down: Matrix,
        scale: float,
        then: Norm | None = None,
    ) -> Tensor:
        sums = self.experts(x, routing, 0, gate_up, down)
        return self.add_expert_sums(residual, sums, scale, then)

    def _then(self, residual: Tensor, norm: Norm | None) -> Tensor:
        return self.rms_norm(residual, norm) if norm else residual
