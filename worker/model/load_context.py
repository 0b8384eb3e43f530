from dataclasses import dataclass, field

from paceline.kernels.interface.backend import Backend
from paceline.worker.model.caches import Caches
from paceline.worker.model.rotary import Rotary
from paceline.worker.parallel.dispatch import Dispatcher
from paceline.worker.spec.model import ModelSpec
from paceline.worker.spec.rope import RopeSpec
from paceline.worker.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class LoadContext:
    """What every layer is built from."""

    model: ModelSpec
    checkpoint: Checkpoint
    backend: Backend
    dispatcher: Dispatcher
    caches: Caches
    _rotaries: dict[RopeSpec, Rotary] = field(default_factory=dict)

    def rotary(self, spec: RopeSpec) -> Rotary:
        """Layers that rotate alike share one, so that a pass works out its angles once."""
        if spec not in self._rotaries:
            self._rotaries[spec] = Rotary(spec, self.backend)
        return self._rotaries[spec]
