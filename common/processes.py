"""Ties a child process to its parent: it dies with the parent, and talks to it over a pipe."""

import ctypes
import signal
import sys

from google.protobuf.message import Message

HEADER_BYTES = 4
HEARTBEAT_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1


def on_parents_death(send: signal.Signals) -> None:
    """Has Linux signal this process then, since a frozen one cannot see a pipe close."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, send)


def framed(message: Message) -> bytes:
    """Puts the message's length before it, in `HEADER_BYTES` bytes."""
    data = message.SerializeToString()
    return len(data).to_bytes(HEADER_BYTES) + data
