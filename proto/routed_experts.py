"""Says how routed experts are stored, between the ranks and the router and in a reply."""

from paceline.proto.control_pb2 import RoutedExpertsShape


def id_bytes(shape: RoutedExpertsShape) -> int:
    return 1 if shape.experts <= 256 else 2


def id_type(shape: RoutedExpertsShape) -> str:
    """Returns the type of an expert's id, as NumPy names it."""
    return f"<u{id_bytes(shape)}"


def row_bytes(shape: RoutedExpertsShape) -> int:
    return shape.layers * shape.top_k * id_bytes(shape)
