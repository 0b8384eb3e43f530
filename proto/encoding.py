"""Encodes, decodes and checks the messages of wire.proto.

Invariants: a message is checked before it is sent and again on receipt, and each kind of message
that every step has counts its steps from 0 with no gap.
"""

from collections import Counter
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import DecodeError

from paceline.common.errors import WireError
from paceline.proto.control_pb2 import Launch
from paceline.proto.wire_pb2 import (
    CommittedRows,
    Draft,
    Drafts,
    Envelope,
    Plan,
    Ready,
    Result,
    ShadowPass,
    VerifyCommand,
)

MAX_WIDTH = 32

WireMessage = Ready | Plan | VerifyCommand | CommittedRows | Result | Draft | Drafts | ShadowPass
M = TypeVar("M", bound=WireMessage)
_FIELDS = {field.message_type: field.name for field in Envelope.DESCRIPTOR.fields}


def private_path(launch: Launch, name: str) -> Path:
    """Returns a path in the runtime folder that no other incarnation uses."""
    return Path(launch.runtime_folder) / f"{launch.incarnation}-{name}"


def channel_address(launch: Launch, rank: int) -> str:
    """Returns where a rank on the leader's node listens: rank 0 to the router, others to rank 0."""
    return f"ipc://{private_path(launch, f'rank-{rank}')}"


def most_rows_at_home(command: VerifyCommand) -> int:
    """Counts the rows of the busiest rank."""
    rows: Counter[int] = Counter()
    for span in command.spans:
        rows[span.home] += span.width
    return max(rows.values(), default=0)


class WireEnd:
    """One end of one channel, which remembers enough to check the order of its messages."""

    def __init__(self, incarnation: int = 0) -> None:
        self._incarnation = incarnation
        self._steps: Counter[type] = Counter()
        self._command = VerifyCommand()

    def encode(self, message: WireMessage) -> bytes:
        self._check(message)
        envelope = Envelope(incarnation=self._incarnation)
        getattr(envelope, _FIELDS[message.DESCRIPTOR]).CopyFrom(message)
        return envelope.SerializeToString()

    def decode(self, data: bytes, *kinds: type[M]) -> M:
        expected = " or ".join(kind.__name__ for kind in kinds)
        try:
            envelope = Envelope.FromString(data)
        except DecodeError as error:
            raise WireError(f"an unreadable message came in place of a {expected}") from error
        _require(envelope.incarnation == self._incarnation, "a message is of another incarnation")
        found = envelope.WhichOneof("body")
        message = getattr(envelope, found) if found else None
        if not isinstance(message, kinds):
            raise WireError(f"expected a {expected}, received {found or 'nothing'}")
        self._check(message)
        return message

    def _check(self, message: WireMessage) -> None:
        if isinstance(message, Ready | Draft | Drafts):
            return
        if isinstance(message, ShadowPass):
            _check_command(message.command)
            return
        kind = type(message)
        if message.step != self._steps[kind]:
            raise WireError(f"{kind.__name__} {message.step} came in place of {self._steps[kind]}")
        if isinstance(message, VerifyCommand):
            _check_command(message)
            self._command = message
        elif isinstance(message, CommittedRows):
            _check_committed_rows(message, self._command)
        elif isinstance(message, Result):
            _check_result(message)
        self._steps[kind] += 1


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise WireError(problem)


def _check_command(command: VerifyCommand) -> None:
    spans, fed, ids_per_token = command.spans[:], command.fed, command.ids_per_token or 1
    homes = [span.home for span in spans]
    _require(homes == sorted(homes), "spans are not in order of home")
    _require(len({span.slot for span in spans}) == len(spans), "a slot has two spans")
    if command.bucket:
        _require(most_rows_at_home(command) <= command.bucket, "a rank's rows overflow the bucket")
    for span in spans:
        width, ids = span.width, len(span.tokens)
        if fed and (width != 1 or ids):
            raise WireError("a fed span is not one pending token")
        if not fed and ids != width * ids_per_token:
            raise WireError("a span's width is not its number of tokens")
        if width < 1 or (width > MAX_WIDTH and not span.prefill):
            raise WireError("a span's width is out of range")
        if span.output_rows > width:
            raise WireError("a span has more output rows than rows")


def _check_committed_rows(message: CommittedRows, command: VerifyCommand) -> None:
    _require(message.step == command.step, "committed rows do not follow their verify command")
    _require(len(message.committed_rows) == len(command.spans), "committed rows miss or add a span")
    for rows, span in zip(message.committed_rows, command.spans, strict=True):
        fewest = span.width if span.prefill else 1
        _require(fewest <= rows <= span.width, "a span's committed rows are out of range")


def _check_result(result: Result) -> None:
    for outcome in result.outcomes:
        most_ids = max(MAX_WIDTH, outcome.committed_rows)
        if outcome.drafted >= MAX_WIDTH or len(outcome.tokens) > most_ids:
            raise WireError("an outcome has more tokens or drafts than a span can")
