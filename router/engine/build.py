import hashlib
from importlib.metadata import version

from paceline.proto.control_pb2 import Model


def fingerprint_of(model: Model, architecture: str) -> str:
    return f"fp_{hashlib.sha256(f'{model.digest} {architecture}'.encode()).hexdigest()[:32]}"


def build_of(model: Model) -> dict[str, str]:
    """What decides a model's tokens, as the log, /version and the metrics name it."""
    return {
        "version": version("paceline"),
        "revision": model.revision,
        "quantization": model.quantization,
    }
