from torch import Tensor

from paceline.worker.model.load_context import LoadContext


class RmsNorm:
    """Over the hidden size."""

    def __init__(self, load: LoadContext, name: str) -> None:
        self._backend = load.backend
        self._epsilon = load.model.norm_epsilon
        self._weight = load.checkpoint.vector(name, load.model.hidden_size)
        self._weight += load.model.norm_offset

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.rms_norm(x, self._weight, self._epsilon)
