"""Checked encoding and decoding of the wire.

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
    """Each incarnation has files of its own."""
    return Path(launch.runtime_folder) / f"{launch.incarnation}-{name}"


def channel_address(launch: Launch, rank: int) -> str:
    """Where a rank on the leader's node hears its orders: rank 0 the router's, others rank 0's."""
    return f"ipc://{private_path(launch, f'rank-{rank}')}"


def most_rows_at_home(verify: VerifyCommand) -> int:
    rows: Counter[int] = Counter()
    for span in verify.spans:
        rows[span.home] += span.width
    return max(rows.values(), default=0)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise WireError(problem)


def _check_verify(verify: VerifyCommand) -> None:
    spans, fed, ids_per_token = verify.spans[:], verify.fed, verify.ids_per_token or 1
    homes = [span.home for span in spans]
    _require(homes == sorted(homes), "spans are not in order of home")
    _require(len({span.slot for span in spans}) == len(spans), "a slot has two spans")
    if verify.bucket:
        _require(most_rows_at_home(verify) <= verify.bucket, "a rank's rows overflow the bucket")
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


def _check_verdict(verdict: CommittedRows, verify: VerifyCommand) -> None:
    _require(verdict.step == verify.step, "a verdict does not follow its verify")
    _require(len(verdict.committed_rows) == len(verify.spans), "a verdict misses or adds a span")
    for rows, span in zip(verdict.committed_rows, verify.spans, strict=True):
        fewest = span.width if span.prefill else 1
        _require(fewest <= rows <= span.width, "a span's committed rows are out of range")


class WireEnd:
    """One end of one channel."""

    def __init__(self, incarnation: int = 0) -> None:
        self._incarnation = incarnation
        self._steps: Counter[type] = Counter()
        self._verify = VerifyCommand()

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
            _check_verify(message.command)
            return
        kind = type(message)
        if message.step != self._steps[kind]:
            raise WireError(f"{kind.__name__} {message.step} came in place of {self._steps[kind]}")
        if isinstance(message, VerifyCommand):
            _check_verify(message)
            self._verify = message
        elif isinstance(message, CommittedRows):
            _check_verdict(message, self._verify)
        elif isinstance(message, Result):
            _require(
                all(
                    o.drafted < MAX_WIDTH and len(o.tokens) <= max(MAX_WIDTH, o.committed_rows)
                    for o in message.outcomes
                ),
                "an outcome has more tokens or drafts than a span can",
            )
        self._steps[kind] += 1
