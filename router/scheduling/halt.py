from enum import Enum, auto


class Halt(Enum):
    """A reason to plan no step. Each is lifted on its own."""

    PAUSE = auto()
    CACHE_RESET = auto()
    RELOAD = auto()
