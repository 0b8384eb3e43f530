"""Sinks, values of their own size, windows whose blocks are freed, and latents."""

import pytest
import torch
from torch.testing import assert_close

from paceline.kernels.interface.formats import AttentionMask
from tests.gpu.checks import ON_GPU, REFERENCE, assert_near, one_type, shorten_lanes
from tests.kernels.drivers import attend, attend_latents

pytestmark = [pytest.mark.gpu_path, one_type]
# Long enough for a second lane, which a step of a few rows gives a program of its own.
LONGEST = 1300 if ON_GPU else 76
LENGTHS, RAGGED = [LONGEST, 3], [[LONGEST - 9, 1], [1, 0], [8, 2]]


def check_chunks(backend, run, width):
    sequences = [torch.randn(n, width) / 2 for n in LENGTHS]
    result = run(backend, sequences, RAGGED)
    assert_near(backend, result, run(REFERENCE, sequences, [LENGTHS]))
    assert torch.equal(result, run(backend, sequences, [LENGTHS]))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "value_size", "window"),
    [
        (2, 1, 48, 80, 0),
        (1, 1, 192, 128, 21),
        *[(64, 8, 64, 64, 128), (64, 8, 192, 128, 128), (64, 4, 192, 128, 0)] * ON_GPU,
        *[(16, 8, 256, 256, 1024), (16, 2, 512, 512, 0)] * ON_GPU,
    ],
)
def test_heads_with_sinks(backend, heads, kv_heads, size, value_size, window, monkeypatch):
    shorten_lanes(monkeypatch)
    shape = kv_heads, size, AttentionMask(window=window), 16
    more = {"value_size": value_size, "sinks": torch.linspace(2, 4, heads)}
    width = (heads + kv_heads) * size + kv_heads * value_size
    check_chunks(backend, lambda *inputs: attend(*inputs, *shape, **more), width)


@pytest.mark.parametrize("heads", [2, *[20, 128] * ON_GPU])
def test_latents(backend, heads, monkeypatch):
    shorten_lanes(monkeypatch)
    check_chunks(backend, lambda *inputs: attend_latents(*inputs, 512, 64), (heads + 1) * 576)


def test_a_sink_may_take_everything_or_nothing(backend):
    inputs = [torch.randn(3, 4 * 16)], [[3]], 1, 16
    result = attend(backend, *inputs, sinks=torch.tensor([1e4, -1e4]))
    assert not result[:, :16].any()
    assert torch.equal(result[:, 16:], attend(backend, *inputs)[:, 16:])


def test_latents_before_the_first_are_not_seen(backend):
    rows = torch.randn(5, 2 * 64)
    rows[0] = torch.nan
    ours, theirs = (attend_latents(b, [rows], [[1], [4]], 48, 16, 1) for b in (backend, REFERENCE))
    assert not ours[1:].isnan().any()
    assert_near(backend, ours[1:], theirs[1:])


@pytest.mark.parametrize("column", [pytest.param(-20, id="latent"), pytest.param(-1, id="key")])
def test_a_broken_latent_does_not_reach_the_rows_before_it(backend, column):
    rows = torch.randn(5, 2 * 32)
    clean = attend_latents(backend, [rows], [[5]], 16, 16)
    rows[3, column] = torch.nan
    clean[3:] = torch.nan
    broken = attend_latents(backend, [rows], [[5]], 16, 16)
    assert_close(broken, clean, atol=0, rtol=0, equal_nan=True)
