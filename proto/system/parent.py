"""Ties a process's life to its parent's."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1


def on_parents_death(send: signal.Signals) -> None:
    """A frozen process cannot see a pipe close, but Linux can still signal it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, send)
