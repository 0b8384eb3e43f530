"""Child processes: their lives, and messages on their pipes.

Ties a process's life to its parent's.

Length-prefixed messages on a pipe, between the router and the codec.
"""

import ctypes
import signal
import sys

from google.protobuf.message import Message

HEADER_BYTES = 4
_PR_SET_PDEATHSIG = 1


def on_parents_death(send: signal.Signals) -> None:
    """A frozen process cannot see a pipe close, but Linux can still signal it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, send)


def framed(message: Message) -> bytes:
    data = message.SerializeToString()
    return len(data).to_bytes(HEADER_BYTES) + data
