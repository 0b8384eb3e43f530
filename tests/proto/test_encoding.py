import re
from pathlib import Path

import pytest

from paceline.common.errors import WireError
from paceline.proto.encoding import WireEnd
from paceline.proto.wire_pb2 import BlockChange, CommittedRows, Envelope, Plan, Span, VerifyCommand
from tests.support.in_process import load_executor


def span(width, **fields):
    return Span(**{"width": width, "tokens": [1] * width, **fields})


def test_a_step_survives_the_round_trip():
    sender, receiver = WireEnd(), WireEnd()
    verify = VerifyCommand(spans=[span(32), span(100, slot=1, prefill=True)])
    for message in (verify, CommittedRows(committed_rows=[7, 100]), VerifyCommand(step=1)):
        assert receiver.decode(sender.encode(message), type(message)) == message


@pytest.mark.parametrize(
    "spans",
    [
        [span(0)],
        [span(33)],
        [span(2, tokens=[1])],
        [span(2, output_rows=3)],
        [span(1), span(1)],
        [span(1, home=1), span(1, slot=1)],
    ],
)
def test_a_bad_verify_is_refused_at_both_ends(spans):
    with pytest.raises(WireError):
        WireEnd().encode(VerifyCommand(spans=spans))
    with pytest.raises(WireError):
        WireEnd().decode(
            Envelope(verify_command=VerifyCommand(spans=spans)).SerializeToString(), VerifyCommand
        )


@pytest.mark.parametrize("rows", [[0, 5], [4, 5], [3, 4], [3]])
def test_committed_rows_must_fit_their_spans(rows):
    codec = WireEnd()
    codec.encode(VerifyCommand(spans=[span(3), span(5, slot=1, prefill=True)]))
    with pytest.raises(WireError):
        codec.encode(CommittedRows(committed_rows=rows))


def test_gaps_truncation_and_wrong_kinds():
    data = Envelope(plan=Plan(step=1, releases=range(9))).SerializeToString()
    with pytest.raises(WireError, match="Plan 1 came in place of 0"):
        WireEnd().decode(data, Plan)
    with pytest.raises(WireError, match="unreadable"):
        WireEnd().decode(data[:-2], Plan)
    with pytest.raises(WireError, match="expected a VerifyCommand, received plan"):
        WireEnd().decode(data, VerifyCommand)
    with pytest.raises(WireError, match="another incarnation"):
        WireEnd(incarnation=1).decode(data, Plan)


@pytest.mark.parametrize(
    ("spans", "blocks"), [([span(17)], [0]), ([span(1)], [64]), ([span(1, tokens=[389])], [0])]
)
def test_indices_that_would_leave_a_buffer_stop_before_the_kernels(granite, spans, blocks):
    with pytest.raises(WireError):
        load_executor(granite).forward(VerifyCommand(spans=spans, blocks=[BlockChange(ids=blocks)]))


def test_nothing_is_pickled():
    root = Path(__file__).parents[2]
    pickling = re.compile(
        r"pickle|_pyobj|(gather|scatter|broadcast|send|recv)_object|torch\.load"
        r"|connection\.(send|recv)\("
    )
    folders = ["cluster", "common", "proto", "router", "worker", "kernels"]
    sources = [path for folder in folders for path in (root / folder).rglob("*.py")]
    assert len(sources) > 30
    assert [path for path in sources if pickling.search(path.read_text())] == []
