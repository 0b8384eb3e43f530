from paceline.kernels.interface.backend import Norm
from paceline.worker.model.load_context import LoadContext


def load_norm(load: LoadContext, name: str) -> Norm:
    """Over the hidden size."""
    weight = load.checkpoint.vector(name, load.model.hidden_size)
    return Norm(weight + load.model.norm_offset, load.model.norm_epsilon)
