"""How a home's first member gives orders to the others, which only execute.

Invariant: once they are ready, the others send nothing back, so the first waits for them only in a
pass's collectives.
"""

from collections.abc import Sequence

from paceline.common.errors import StartupError
from paceline.proto.wire_pb2 import CommittedRows, Ready, VerifyCommand
from paceline.worker.parallel.channel import Channel


class Members:
    """The first member's channels to the rest of its home. A home of one rank has none."""

    def __init__(self, channels: Sequence[Channel] = ()) -> None:
        self._channels = channels

    def send(self, message: VerifyCommand | CommittedRows) -> None:
        """Call it before acting on the message, so that all the members work on it at once."""
        if self._channels:
            self._channels[0].send_to_all(message, self._channels[1:])


def gather_ready(ready: Ready, channels: Sequence[Channel], first: int = 0) -> None:
    """`ready` lists the ranks from `first` on. This waits for the next ones, and adds them."""
    for channel in channels:
        if (theirs := channel.receive(Ready)).device_kind != ready.device_kind:
            raise StartupError(
                f"rank {first + len(ready.ranks)} is on {theirs.device_kind} and rank {first} on "
                f"{ready.device_kind}, so replies would depend on where they ran"
            )
        ready.ranks.extend(theirs.ranks)
