"""Nothing here imports torch, so that a model's description can name a mask."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionMask:
    """Which positions a row attends to. By default, all up to its own."""

    first: int = 0
    window: int = 0  # if not 0, none this far back or further
    whole_span: bool = False  # the later rows of its span too


CAUSAL = AttentionMask()
