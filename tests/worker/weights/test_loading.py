"""The work of loading, counted on checkpoints that have DeepSeek-V3's tensors at a tiny width."""

import re
import sys

import pytest

from benchmarks.loading import measure_loading, write_narrow_deepseek
from paceline.worker.config.shards import locate_tensors
from paceline.worker.parallel.placement import Placement
from paceline.worker.weights import tensors


def narrow(folder, layers, experts):
    folder.mkdir(exist_ok=True)
    write_narrow_deepseek(
        folder, num_hidden_layers=layers, first_k_dense_replace=0, n_routed_experts=experts
    )
    return folder


def test_a_rank_reads_its_own_experts_once_and_no_others(tmp_path):
    stored = locate_tensors(narrow(tmp_path, 2, 32))
    sizes = {name: each.end - each.start for name, each in stored.items()}
    for rank in 0, 5, 7:
        others = "|".join(str(each) for each in range(32) if each // 4 != rank)
        unwanted = re.compile(rf"\.experts\.({others})\.|\.layers\.2\.")  # the second is MTP
        expected = [each for each in sizes.items() if not unwanted.search(each[0])]
        assert sorted(measure_loading(tmp_path, Placement(rank, 8)).mapped) == sorted(expected)


def lines_run(folder):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        measure_loading(folder, Placement(0, 8))
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.parametrize("sizes", [[(n, 16) for n in (1, 3, 5)], [(1, n) for n in (16, 80, 144)]])
def test_equal_steps_in_layers_or_experts_add_equal_work(sizes, tmp_path):
    folders = [narrow(tmp_path / str(index), *size) for index, size in enumerate(sizes)]
    lines_run(folders[0])  # fills the libraries' caches
    small, medium, large = map(lines_run, folders)
    assert large - medium == pytest.approx(medium - small, rel=0.01)


def test_progress_is_reported_by_share_or_by_time_and_not_by_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_REPORT_SHARE", 0.1)
    monkeypatch.setattr(tensors, "_REPORT_SECONDS", 3600)
    assert 6 <= measure_loading(narrow(tmp_path, 2, 16), Placement()).reports <= 11
    monkeypatch.setattr(tensors, "_REPORT_SECONDS", 0)
    slow = measure_loading(tmp_path, Placement())
    assert slow.reports > len(slow.mapped)
