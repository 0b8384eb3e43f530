import re
from pathlib import Path

import pytest

from paceline.common.errors import WireError
from paceline.proto.encoding import WireEnd, pack_ints
from paceline.proto.wire_pb2 import (
    BlockChange,
    CommittedRows,
    Envelope,
    HomeResult,
    Offer,
    Plan,
    Result,
    Span,
    VerifyCommand,
)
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


def home_result(widths, committed_rows, tokens, slots=2):
    arrays = {"slots": range(slots), "widths": widths, "committed_rows": committed_rows}
    arrays["tokens"] = [7] * tokens
    return HomeResult(**{name: pack_ints(values) for name, values in arrays.items()})


@pytest.mark.parametrize(
    "bad",
    [
        home_result([1, 1], [1, 1], 3),
        home_result([1, 1], [1, 1], 2, slots=3),
        home_result([1, 33], [1, 1], 2),
        home_result([1, 3], [2, 1], 3),
        home_result([1, 3], [0, 3], 3),
        home_result([1, 3], [1, 2], 4),
        HomeResult(slots=b"1", widths=b"1", committed_rows=b"1"),
    ],
)
def test_a_results_arrays_are_checked_at_both_ends(bad):
    good = Result(homes=[home_result([1, 1], [1, 1], 2), home_result([32, 3], [32, 1], 33), {}])
    assert WireEnd().decode(WireEnd().encode(good), Result) == good
    result = Result(homes=[*good.homes, bad])
    with pytest.raises(WireError):
        WireEnd().encode(result)
    with pytest.raises(WireError):
        WireEnd().decode(Envelope(result=result).SerializeToString(), Result)


def test_an_offer_is_for_the_latest_plan():
    end = WireEnd()
    for message in Plan(), Offer(), Offer(), Plan(step=1):
        end.encode(message)
    with pytest.raises(WireError, match="latest plan"):
        end.encode(Offer())


def test_a_drafters_passes_come_between_one_steps_committed_rows_and_the_next():
    end, drafting = WireEnd(), VerifyCommand(spans=[span(1)], draft_pass=0)
    for message in drafting, drafting, VerifyCommand(spans=[span(3)]):
        end.encode(message)
    for early in VerifyCommand(step=1), VerifyCommand(step=1, draft_pass=0):
        with pytest.raises(WireError, match="not committed"):
            end.encode(early)
    end.encode(CommittedRows(committed_rows=[2]))
    with pytest.raises(WireError, match="0 came in place of 1"):
        end.encode(drafting)


def test_an_executor_checks_its_commands_and_committed_rows_as_a_channel_does(granite):
    executor, blocks = load_executor(granite), [BlockChange(ids=[0, 1, 2])]
    with pytest.raises(WireError, match="width is out of range"):
        executor.forward(VerifyCommand(spans=[span(33)], blocks=blocks))
    with pytest.raises(WireError, match="rows that its home offered"):
        executor.forward(VerifyCommand(spans=[span(2)], blocks=blocks, rows=[3], output_rows=[0]))
    with pytest.raises(WireError, match="committed rows are out of range"):
        executor.commit(VerifyCommand(spans=[span(2)]), CommittedRows(committed_rows=[3]))


def test_gaps_truncation_and_wrong_kinds():
    data = Envelope(plan=Plan(step=1, homes=[{"releases": range(9)}])).SerializeToString()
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
