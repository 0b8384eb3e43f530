"""Whether a server may return routed experts, and in what shape."""

from paceline.cluster.planning.settings import Settings
from paceline.proto.control_pb2 import RoutesShape
from paceline.proto.system.errors import StartupError
from paceline.worker.spec.layers import ExpertsSpec
from paceline.worker.spec.model import ModelSpec

_FLAG = "--enable-return-routed-experts"


def check_routes_have_a_key(settings: Settings) -> None:
    """For a server with ports. A script's own cluster has no other client."""
    if settings.enable_return_routed_experts and not settings.api_key:
        raise StartupError(f"{_FLAG} needs --api-key")


def routes_shape(spec: ModelSpec, settings: Settings) -> RoutesShape | None:
    if not settings.enable_return_routed_experts:
        return None
    mlps = [layer.mlp for layer in spec.layers if isinstance(layer.mlp, ExpertsSpec)]
    if not mlps:
        raise StartupError(f"{_FLAG} needs a model with experts, and this one is dense")
    return RoutesShape(layers=len(mlps), top_k=mlps[0].routing.top_k, experts=spec.experts)
