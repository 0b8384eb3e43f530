"""What can be counted of the GPU path's cost with no GPU: launches, programs and bytes."""

from math import prod

import pytest
import torch

from paceline.kernels.interface.backend import AttentionMetadata
from paceline.worker.config.step_memory import GRAPH_OVERHEAD_BYTES, reserve_bytes
from tests.kernels.drivers import ints, sampling

pytestmark = [pytest.mark.gpu_path, pytest.mark.usefixtures("backend_class")]
QWEN, HYBRID = "qwen3-30b-a3b", "qwen3.5-35b-a3b"
EIGHTH = {"max_num_batched_tokens": 512}  # for each of 8 homes


def launches_of(shape, rows, *, ranks=1, layers=4):
    """Of a step with a bucket, as its graph and its head make them."""
    from tests.gpu.dry_rank import DryRank
    from tests.gpu.recording import Trace, intercepted

    rank = DryRank(shape, ranks=ranks, layers=layers, max_num_batched_tokens=rows)
    with intercepted(lambda *_: None):
        rank.warm_up(spare_bytes=None)
    return Trace(lambda: rank.step(*[(0, 1, 1)] * rows)).launches


@pytest.mark.parametrize(
    ("shape", "rows", "ranks", "each_layer"),
    [
        (QWEN, 1, 1, 11),
        (QWEN, 32, 1, 12),
        (QWEN, 1, 8, 14),
        (HYBRID, 1, 1, 18.75),
        ("gpt-oss-20b", 1, 1, 10.5),
        ("deepseek-v3", 1, 8, 25),
    ],
)
def test_launches_a_step(shape, rows, ranks, each_layer):
    four, eight = (len(launches_of(shape, rows, ranks=ranks, layers=n)) for n in (4, 8))
    assert (eight - four) / 4 <= each_layer
    assert four - 4 * each_layer <= (9 if ranks == 1 else 14)


def test_one_stream_spreads_every_matmul_over_the_card():
    launches = launches_of(QWEN, 1, layers=1)
    programs = [prod(grid) for name, grid in launches if name in ("_linear", "_grouped")]
    qkv, out, router, gate_up, down, _ = programs
    assert (qkv, out, router, gate_up, down) == (80, 128, 16, 192, 256)


def test_a_row_is_sampled_by_many_programs():
    from tests.gpu.dry_rank import DryRank
    from tests.gpu.recording import Trace

    backend, logits = DryRank(QWEN, layers=1).backend, torch.empty(1, 151936, device="meta")
    how = sampling([(1, 0.9, 0, 40)], [0])
    launches = Trace(lambda: backend.sample(logits, how)).launches
    assert launches == [("_peaks", (1, 38)), ("_survey", (1, 38)), ("_decide", (1,))]


@pytest.mark.parametrize("chunk", [0, 700])
def test_a_long_context_is_split_in_any_company(backend_class, monkeypatch, chunk):
    from paceline.kernels.gpu import attention

    def only_plan(kernel, grid, *arguments, launch=attention.launch, **options):
        if kernel is attention.rotate_and_store:
            plans.append(arguments[12])
            launch(kernel, (1, 1), *arguments, **options)

    backend, plans = backend_class(torch.float16), []
    monkeypatch.setattr(attention, "launch", only_plan)
    positions = [32767, *[100] * 126, 600, *range(9000, 9000 + chunk)]
    spans = [*range(129), 128 + chunk], positions, [], [0] * 129, [0] * 2048
    metadata = AttentionMetadata(*(ints(each).to(backend.device) for each in spans))
    qkv, rotation = (torch.zeros(len(positions), n, device=backend.device) for n in (48, 16))
    backend.attention(qkv, rotation, backend.new_kv_cache(1, 1, 16, 16), metadata, 1.0)
    items = plans[0][:130].diff().tolist()
    assert items == [32, *[1] * 126, 3, -(-chunk // 64)]


def test_equal_counts_are_exchanged_without_copies():
    from tests.gpu.dry_rank import DryRank
    from tests.gpu.recording import Memory, intercepted

    rank = DryRank(QWEN, ranks=8, layers=1)
    group, sums = rank.model.dispatcher, torch.empty(512, 2049, dtype=torch.int64, device="meta")
    with intercepted(lambda *_: None), rank.in_group():
        held = [
            Memory(lambda: (group.dispatch(sums[:64], counts), group.combine(sums, counts))).peak  # noqa: B023
            for counts in ([64] * 8, [64, 63, 65, *[64] * 5])
        ]
    assert held == [9 * sums.nbytes // 8, 2 * sums.nbytes]


@pytest.mark.parametrize(
    ("shape", "drafter", "ranks", "limits", "most_gb"),
    [
        (QWEN, "", 1, {}, 2),
        (QWEN, "dflash", 1, {}, 2),
        (QWEN, "draft", 8, EIGHTH, 2.5),
        (HYBRID, "mtp", 1, {"max_num_seqs": 8}, 2),
        (HYBRID, "mtp", 8, EIGHTH | {"max_num_seqs": 32}, 3.5),
        ("granite-3.1-1b-a400m", "", 2, {"max_num_batched_tokens": 16384}, 3),
        ("gpt-oss-20b", "", 1, {}, 3),
        ("gemma-4-26b-a4b", "", 2, {}, 4),
        ("deepseek-v3", "mtp", 8, EIGHTH, 9),
        (QWEN, "", 8, {}, 4.5),
    ],
)
def test_the_reserve_is_small_and_planning_foresees_it(shape, drafter, ranks, limits, most_gb):
    from tests.gpu.dry_rank import DryRank
    from tests.gpu.recording import Memory, intercepted

    rank, peaks = DryRank(shape, drafter=drafter, ranks=ranks, **limits), []

    def measure(runs):
        peaks.extend(Memory(run).peak for run in runs)
        return 0

    with intercepted(lambda *_: None):
        rank.warm_up(spare_bytes=measure)
    measured = sum(peaks) + GRAPH_OVERHEAD_BYTES
    foreseen = reserve_bytes(rank.spec, rank.drafter_spec, rank.limits)
    assert measured <= foreseen <= 1.5 * measured
    assert measured < most_gb * 1e9
