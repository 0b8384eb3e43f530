"""What a CUDA graph needs of a pass, shown on tensors that have no values to read."""

from array import array
from collections import Counter

import pytest

from paceline.proto.control_pb2 import Limits
from paceline.proto.wire_pb2 import Span
from paceline.worker.layers.batch import HostBatch, RowCounts
from paceline.worker.runtime.model_drafter import DraftSpan
from paceline.worker.runtime.passes import buckets_for
from tests.checkpoints import FAMILIES, write_checkpoint

pytestmark = [pytest.mark.gpu_path, pytest.mark.usefixtures("backend_class")]
SMALL = {"max_num_seqs": 4, "max_drafts": 3, "max_num_batched_tokens": 8, "max_model_len": 400}
TABLES = {slot: array("i", range(1 + 6 * slot)) for slot in range(4)}
DRAFTERS = [("qwen3.5-35b-a3b", "mtp"), ("qwen3-30b-a3b", "dflash"), ("qwen3-30b-a3b", "draft")]


def batch_of(own, homes, bucket, homes_and_widths):
    spans, counts = [], RowCounts([0] * homes, [0] * homes)
    for slot, (home, n) in enumerate(homes_and_widths):
        counts.rows[home] += n
        counts.output_rows[home] += n // 2
        if home == own:
            spans.append(Span(slot=slot, position=5 * slot, tokens=[slot] * n, output_rows=n // 2))
    return HostBatch(spans, bucket, [TABLES], counts=counts)


def captures_of(rank):
    """Warms it up. Returns what each graph holds, the target's largest first."""
    from tests.gpu.recording import Trace, intercepted

    traces = []

    def capture(forward):
        traces.append(trace := Trace(forward))
        assert "'cpu'" not in repr(trace.calls), "the pass copies from the host"
        return lambda: trace.result

    with intercepted(lambda *_: None):
        rank.warm_up(capture=capture, spare_bytes=None)
    return traces


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("own", "name"), [(0, "1"), (2, "3"), (1, "1x3"), (0, "2x2")])
def test_a_step_depends_on_its_bucket_alone(family, own, name, tmp_path):
    from tests.gpu.dry_rank import DryRank, layout
    from tests.gpu.recording import Trace, outline

    limits = SMALL | {"max_num_seqs": 12} | layout(name)
    rank = DryRank(write_checkpoint(family, tmp_path), rank=own, **limits)
    home, homes = rank.placement.home, rank.placement.homes
    captured, model, graphs = captures_of(rank)[0].calls, rank.model, rank.graphs
    idle = graphs.sizes.idle_batch(8).arrays
    for spans in [(0, 8)], [(0, 1), (0, 1), (homes - 1, 2), (homes - 1, 4)]:
        batch = batch_of(home, homes, graphs.sizes.bucket(8), spans)
        *fixed, blocks = model.backend.upload(batch.arrays, graphs.inputs)
        *padding, all_blocks = model.backend.upload(idle, graphs.inputs)
        assert outline(fixed) == outline(padding)
        assert blocks.storage_offset() == all_blocks.storage_offset()
        assert len(blocks) <= len(all_blocks)
        batch.make_room(len(all_blocks))
        on_device = batch.upload(model.backend, graphs.inputs)
        with rank.in_group():
            assert Trace(lambda: model.forward(on_device)).calls == captured  # noqa: B023


def test_reading_a_value_on_the_host_would_be_noticed(granite, monkeypatch):
    from tests.gpu.dry_rank import DryRank

    rank = DryRank(granite, **SMALL)
    monkeypatch.setattr(rank.backend, "rotation", lambda positions, _: int(positions.max()))
    with pytest.raises(RuntimeError, match="meta"):
        captures_of(rank)


@pytest.mark.parametrize(("shape", "drafter"), DRAFTERS)
def test_a_drafters_layers_are_all_in_its_graphs(shape, drafter):
    from tests.gpu.dry_rank import DryRank
    from tests.gpu.recording import Trace

    rank = DryRank(shape, drafter=drafter, **SMALL)
    captures_of(rank)
    spans = [DraftSpan(slot=slot, position=1, tokens=[0], count=3) for slot in range(3)]
    eager = Counter(name for name, _ in Trace(lambda: rank.drafter.draft(spans, TABLES)).launches)
    passes = 1 if drafter == "dflash" else 3
    assert eager["_linear"] == eager["_decide"] == passes
    assert "_attend" not in eager


def test_a_short_prefill_launches_only_its_head():
    from tests.gpu.dry_rank import DryRank
    from tests.gpu.recording import Trace

    rank = DryRank("qwen3-30b-a3b", layers=1)
    captures_of(rank)

    def kernels(chunk):
        launches = Trace(lambda: rank.step((0, 1, 1), (0, chunk, 1))).launches
        return [name for name, grid in launches if grid]

    assert kernels(767) == ["_linear"]
    assert "_attend" in kernels(768)


@pytest.mark.parametrize("name", ["3", "1x3", "1x3ep"])
def test_all_ranks_match_their_collectives_and_replay_every_graph_in_warm_up(name):
    from tests.gpu.dry_rank import DryRank, layout
    from tests.gpu.recording import COLLECTIVES, intercepted

    def warm_up(own):
        events, captured = [], []

        def note(kernel, grid, arguments, options):
            if isinstance(kernel, str):
                events.append((kernel, *arguments))

        def capture(forward):
            captured.append(index := len(captured))
            return lambda: events.append(("replay", index)) or forward()

        rank = DryRank("qwen3.5-35b-a3b", drafter="mtp", rank=own, **SMALL, **layout(name))
        with intercepted(note):
            rank.warm_up(capture=capture, synchronize=lambda: events.append(("wait",)))
        assert [event[1] for event in events if event[0] == "replay"] == captured
        assert len(captured) > len(rank.graphs.sizes.buckets)
        assert events[-1] == ("wait",)
        return events

    kinds = set()
    for calls in zip(*map(warm_up, range(3)), strict=True):
        (kind,) = {call[0] for call in calls}
        kinds.add(kind)
        if kind == "all_to_all_single":
            received, sent = ([call[index] for call in calls] for index in (3, 4))
            assert received == [list(column) for column in zip(*sent, strict=True)]
            assert len({(call[2].dtype, call[2].shape[1]) for call in calls}) == 1
        elif kind not in ("replay", "wait"):
            assert len({(call[1].dtype, call[1].shape) for call in calls}) == 1
    # Only equal counts are summed in transit, and no bucket here has three equal shares.
    assert kinds > set(COLLECTIVES if name == "3" else COLLECTIVES[:2])


def test_buckets_stop_at_a_steps_rows_or_where_launching_is_no_longer_the_limit():
    assert buckets_for(Limits(max_num_seqs=4, max_num_batched_tokens=15)) == [1, 2, 4, 8, 12, 15]
    many = Limits(max_num_seqs=900, max_drafts=15, max_num_batched_tokens=4096)
    assert buckets_for(many)[-3:] == [384, 512, 768]
