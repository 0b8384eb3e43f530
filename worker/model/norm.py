from torch import Tensor

from paceline.worker.model.load_context import LoadContext


class RmsNorm:
    def __init__(self, load: LoadContext, name: str) -> None:
        self._backend = load.backend
        self._epsilon = load.config.norm_epsilon
        self._weight = load.checkpoint.vector(name, load.config.hidden_size)
        self._weight += load.config.norm_offset

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.rms_norm(x, self._weight, self._epsilon)
