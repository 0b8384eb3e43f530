from pathlib import Path

import pytest

from paceline.cluster.planning import limits
from paceline.cluster.planning.settings import DeviceKind
from paceline.kernels.cpu import _native
from paceline.kernels.interface.formats import INT8
from paceline.worker.config.families.registry import read_config

GRANITE = Path(__file__).parents[3] / "benchmarks/shapes/granite-3.1-1b-a400m"


@pytest.mark.parametrize(
    ("instruction_set", "rounding", "rows"),
    [
        ("avx2", None, (23, 81)),
        ("avx2", INT8, (23, 81)),
        ("amx", None, (47, 81)),
        ("amx", INT8, (95, 163)),
        ("avx512-bf16", None, (95, 163)),
    ],
)
def test_chunks_grow_with_the_speed_of_multiplying(monkeypatch, instruction_set, rounding, rows):
    monkeypatch.setattr(_native, "instruction_sets", lambda: [instruction_set])
    sizes = limits.chunk_sizes(read_config(GRANITE).rounded(rounding), DeviceKind.CPU)
    assert (sizes.least_rows, sizes.most_rows) == rows
