from importlib.metadata import version

from paceline.proto.control_pb2 import Model


def build_of(model: Model) -> dict[str, str]:
    """What decides a model's tokens, as the log, /version and the metrics name it."""
    return {
        "version": version("paceline"),
        "revision": model.revision,
        "quantization": model.quantization,
    }
