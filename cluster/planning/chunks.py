"""How small a chunk of a prompt may be and still pay for reading the weights."""

from paceline.cluster.planning.settings import DeviceKind
from paceline.kernels.cpu import _native
from paceline.kernels.interface.formats import INT8
from paceline.proto.control_pb2 import Chunks
from paceline.worker.spec.layers import ExpertsSpec
from paceline.worker.spec.model import ModelSpec

# On a GPU, a few rows wake nearly as many experts as hundreds do, and a whole step is short.
_ON_A_GPU = Chunks(least_rows=512)
# The rows that each weight must meet for a CPU to prefill at about 75% of its best, and at 95%.
_LEAST_REUSE, _AMPLE_REUSE = 7, 24
_ATTENTION_COST = 3  # for a query's value and a position: two multiplies, dearer than a matmul's


def chunk_sizes(spec: ModelSpec, device: DeviceKind) -> Chunks:
    if device is DeviceKind.CUDA:
        return _ON_A_GPU
    weights = used = attention = 0
    width, dots = _speed_ups(spec)
    for layer in spec.layers:
        mixer, mlp, hidden = layer.mixer, layer.mlp, spec.hidden_size
        own = mixer.weight_count(hidden) + mlp.weight_count(hidden, 1)
        weights, used = weights + own, used + own
        if isinstance(mlp, ExpertsSpec):
            used -= (mlp.experts - mlp.routing.top_k) * 3 * mlp.inner_size * hidden
        attention += mixer.reach * _ATTENTION_COST * dots
    return Chunks(
        least_rows=width * dots * _LEAST_REUSE * weights // used,
        # A newcomer waits for such a chunk, so it grows less.
        most_rows=dots * _AMPLE_REUSE * weights // used,
        doubling_context=used // attention if attention else 0,
    )


def _speed_ups(spec: ModelSpec) -> tuple[int, int]:
    """Over the AVX2 that the constants are for: of wider vectors, and of dot products.

    Attention gains only from the first.
    """
    fastest = _native.instruction_sets()[0]
    in_integers = spec.weights.of_layers == INT8 or spec.weights.of_layers.bits == 4
    has_dots = fastest == "avx512-bf16" or (fastest in ("amx", "avx512-vnni") and in_integers)
    return 1 if fastest in ("avx2", "portable") else 2, 2 if has_dots else 1
