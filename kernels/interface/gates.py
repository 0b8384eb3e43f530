"""How a gated matrix joins a gate and an up. Nothing here imports torch."""

import math
from typing import NamedTuple


class Gate(NamedTuple):
    """g * sigmoid(slope * g + cubic * g^3) * (u + shift).

    g is the gate, at most `limit`, and u is the up, within `limit` of 0.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


SILU = Gate()
GELU = Gate(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # its tanh form
