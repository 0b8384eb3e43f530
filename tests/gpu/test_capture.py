"""What a CUDA graph needs of a step, shown on tensors that have no values to read."""

from array import array

import pytest
import torch

from paceline.proto.control_pb2 import Limits
from paceline.proto.wire_pb2 import Span, Verify
from paceline.worker.model.batch import HostBatch
from paceline.worker.parallel.placement import Placement
from paceline.worker.runtime.graphs import StepGraphs, buckets_for
from paceline.worker.spec.families.registry import read_config
from tests.checkpoints import FAMILIES, write_checkpoint

pytestmark = [pytest.mark.gpu_path, pytest.mark.usefixtures("backend_class")]
LIMITS = Limits(max_num_seqs=4, max_drafts=3, max_num_batched_tokens=64, max_model_len=400)
TABLES = {slot: array("i", range(1 + 6 * slot)) for slot in range(4)}


def verify_of(*homes_and_widths):
    spans = [
        Span(slot=slot, home=home, position=5 * slot, width=n, tokens=[slot] * n, output_rows=n)
        for slot, (home, n) in enumerate(homes_and_widths)
    ]
    return Verify(spans=spans, bucket=8)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("placement", [Placement(), Placement(0, 3), Placement(2, 3)], ids=str)
def test_a_step_depends_on_its_bucket_alone(family, placement, tmp_path):
    from tests.gpu.recording import Trace, model_without_values, outline

    model = model_without_values(
        read_config(write_checkpoint(family, tmp_path)), torch.bfloat16, placement
    )
    model.caches.allocate(30)
    traces = []
    graphs = StepGraphs(model, LIMITS, lambda step: traces.append(Trace(step).calls))
    captured = traces[graphs.buckets[::-1].index(8)]
    assert sum(call[0] == "all to all" for call in captured) >= 2 * (placement.ranks > 1)
    assert "'cpu'" not in repr(captured), "the step copies from the host"

    last = placement.ranks - 1
    for verify in (verify_of((0, 8)), verify_of((0, 1), (0, 1), (last, 2), (last, 4))):
        batch = HostBatch(verify.spans, verify.bucket, TABLES, placement)
        *fixed, blocks = model.backend.upload(batch.arrays, graphs.inputs)
        *idle, all_blocks = model.backend.upload(graphs._idle_batch(8).arrays, graphs.inputs)
        assert outline(fixed) == outline(idle)
        assert blocks.storage_offset() == all_blocks.storage_offset()
        assert len(blocks) <= len(all_blocks)
        batch.arrays = batch.arrays._replace(blocks=graphs._all_tables)
        on_device = batch.upload(model.backend, graphs.inputs)
        calls = Trace(lambda: model(on_device)).calls  # noqa: B023
        assert calls == captured[: len(calls)]


def test_reading_a_value_on_the_host_would_be_noticed(granite, monkeypatch):
    from tests.gpu.recording import Trace, model_without_values

    model = model_without_values(read_config(granite), torch.bfloat16)
    model.caches.allocate(30)
    monkeypatch.setattr(model.backend, "rotation", lambda positions, _: int(positions.max()))
    with pytest.raises(RuntimeError, match="meta"):
        StepGraphs(model, LIMITS, Trace)


def test_buckets_cover_every_step_without_prefill():
    assert buckets_for(LIMITS) == [1, 2, 4, 8, 12, 16]
    assert buckets_for(Limits(max_num_seqs=1, max_num_batched_tokens=9)) == [1]
    many = Limits(max_num_seqs=600, max_drafts=15, max_num_batched_tokens=4096)
    assert buckets_for(many)[-3:] == [384, 512, 600]
