"""Sinks, values of their own size, windows whose blocks are freed, and latents."""

import pytest
import torch
from torch.testing import assert_close

from paceline.kernels.interface.formats import AttentionMask
from tests.kernels.checks import REFERENCE
from tests.kernels.drivers import BASELINE, attend, attend_latents

LENGTHS = [150, 1, 33]
RAGGED = [[17, 0, 1], [100, 1, 2], [3, 0, 16], [5, 0, 4], [25, 0, 10]]
ROW_BY_ROW = [[int(i == j) for j in range(3)] for i, n in enumerate(LENGTHS) for _ in range(n)]


def check_chunks(backend, run, width):
    sequences = [torch.randn(n, width) for n in LENGTHS]
    result = run(backend, sequences, RAGGED)
    assert_close(result, run(REFERENCE, sequences, [LENGTHS]), atol=1e-3, rtol=0)
    assert torch.equal(result, run(backend, sequences, [LENGTHS]))
    assert torch.equal(result, run(BASELINE, sequences, ROW_BY_ROW))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "value_size", "window", "sunk"),
    [
        (6, 2, 32, 32, 0, True),
        (3, 3, 48, 32, 0, False),
        (4, 1, 16, 80, 0, False),
        (4, 4, 16, 16, 1, False),
        (2, 2, 32, 32, 16, True),
        (7, 1, 32, 32, 17, False),
        (6, 2, 192, 128, 21, True),
        (2, 1, 512, 512, 70, False),
    ],
)
def test_heads(backend, heads, kv_heads, size, value_size, window, sunk):
    shape = kv_heads, size, AttentionMask(window=window), 16
    more = {"value_size": value_size, "sinks": 3 * torch.randn(heads) if sunk else None}
    width = (heads + kv_heads) * size + kv_heads * value_size
    check_chunks(backend, lambda *inputs: attend(*inputs, *shape, **more), width)


def test_a_sink_may_take_everything_or_nothing(backend):
    inputs = [torch.randn(20, 4 * 16)], [[20]], 1, 16
    result = attend(backend, *inputs, sinks=torch.tensor([1e4, -1e4]))
    assert result[:, :16].abs().max() < 1e-30
    assert torch.equal(result[:, 16:], attend(backend, *inputs)[:, 16:])


def test_a_broken_row_reaches_only_the_rows_whose_window_holds_it(backend):
    qkv, rest = torch.randn(40, 4 * 16), ([[40]], 1, 16, AttentionMask(window=5))
    clean = attend(backend, [qkv], *rest)
    qkv[18] = torch.nan
    clean[18:23] = torch.nan
    assert_close(attend(backend, [qkv], *rest), clean, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("heads", "latent", "rotated"),
    [(1, 16, 16), (6, 48, 16), (20, 80, 32), (35, 16, 16), (2, 512, 64)],
)
def test_latents(backend, heads, latent, rotated):
    width = (heads + 1) * (latent + rotated)
    check_chunks(backend, lambda *inputs: attend_latents(*inputs, latent, rotated), width)


def test_threads_that_share_one_row_of_latents_give_the_same_bits(backend):
    rows = [torch.randn(600, 4 * 112)]
    shared = attend_latents(backend, rows, [[598], [1], [1]], 96, 16)
    assert torch.equal(shared, attend_latents(BASELINE, rows, [[600]], 96, 16))


def test_latents_before_the_first_are_not_seen(backend):
    rows = torch.randn(40, 4 * 48)
    rows[0] = torch.nan
    ours, theirs = (attend_latents(b, [rows], [[1], [39]], 32, 16, 1) for b in (backend, REFERENCE))
    assert_close(ours[1:], theirs[1:], atol=1e-3, rtol=0)


def test_a_broken_latent_does_not_reach_the_rows_before_it(backend):
    rows = torch.randn(9, 3 * 32)
    clean = attend_latents(backend, [rows], [[9]], 16, 16)
    rows[5, -20] = torch.nan
    clean[5:] = torch.nan
    broken = attend_latents(backend, [rows], [[9]], 16, 16)
    assert_close(broken, clean, atol=0, rtol=0, equal_nan=True)
