"""The experts that a sequence's tokens were routed to, gathered until it ends."""

import io

import numpy as np

from paceline.proto.control_pb2 import RoutesShape
from paceline.proto.protocol.routes import id_type, row_bytes
from paceline.proto.wire_pb2 import Outcome


class Routes:
    def __init__(self, shape: RoutesShape) -> None:
        self._shape, self._row_bytes, self._rows = shape, row_bytes(shape), bytearray()

    def add(self, outcome: Outcome, *, has_picked: bool) -> None:
        """Rows come again after a preemption. Those that a token was picked from are final."""
        start = outcome.routed_from * self._row_bytes
        if start > len(self._rows):
            raise ValueError(f"no experts came for the rows before {outcome.routed_from}")
        if not has_picked:
            del self._rows[start:]
        self._rows += outcome.routed_experts[len(self._rows) - start :]

    def take_npy(self, rows: int) -> bytes:
        """A step may have run past the reply's end."""
        shape, file, held, self._rows = self._shape, io.BytesIO(), self._rows, bytearray()
        ids = np.frombuffer(held, id_type(shape), rows * shape.layers * shape.top_k)
        np.save(file, ids.reshape(rows, shape.layers, shape.top_k))
        return file.getvalue()
