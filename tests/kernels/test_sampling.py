"""The kernels that sample tokens, against versions that sort."""

import pytest
import torch
from scipy.stats import chisquare
from torch.testing import assert_close

from paceline.kernels.interface.noise import gumbel, noise_key
from paceline.kernels.reference.backend import ReferenceBackend
from tests.kernels.drivers import (
    BASELINE,
    SAMPLING_SETTINGS,
    adjustments,
    ints,
    rough_logits,
    sampling,
)

REFERENCE = ReferenceBackend()


@pytest.mark.parametrize("size", [1, 7, 389, 5000])
def test_sample(backend, size):
    settings = SAMPLING_SETTINGS
    logits = rough_logits(len(settings), size)
    logits[-1, -1], logits[-2] = torch.nan, -torch.inf
    how = sampling(settings, [noise_key(7, row) for row in range(len(settings))])
    tokens = backend.sample(logits, how)
    assert tokens[-2:].tolist() == [-1, -1]
    assert torch.equal(tokens, REFERENCE.sample(logits, how))
    assert backend.sample(logits[:0], sampling([], [])).shape == (0,)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [((1, 1, 0, 0), 40), ((0.7, 0.8, 0, 0), 12), ((2, 1, 0, 5), 5), ((1, 1, 0.25, 0), 14)],
)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_samples_follow_the_distribution(settings, kept, varied):
    draws, logits = 20_000, -0.1 * torch.arange(40.0)
    keys = [noise_key(*((i, 3) if varied == "seed" else (3, i))) for i in range(draws)]
    tokens = BASELINE.sample(logits.repeat(draws, 1), sampling([settings] * draws, keys))
    expected = (logits[:kept].double() / settings[0]).softmax(0) * draws
    assert tokens.max() == kept - 1
    assert chisquare(tokens.bincount(), expected).pvalue > 1e-3
    assert chisquare(tokens.bincount(), expected.flip(0)).pvalue < 1e-6


def test_the_noise_of_a_seed_never_changes():
    key = noise_key(7, 100, 2)
    assert (key, gumbel(key, torch.arange(3).numpy()).round(6).tolist()) == (
        5737877806288675032,
        [0.834704, 1.11598, 1.707078],
    )


def test_adjust(backend):
    logits, changes = torch.randn(5, 100), adjustments()
    assert torch.equal(backend.adjust(logits, changes), REFERENCE.adjust(logits, changes))


@pytest.mark.parametrize(("size", "top"), [(1, 1), (7, 7), (389, 0), (5000, 20)])
def test_logprobs(backend, size, top):
    logits, tokens = rough_logits(9, size), torch.randint(size, (9,)).int()
    logits[1, 0], tokens[2] = torch.nan, -1
    rows = ints([8, 0, 1, 2, 3, 6])
    ids, values = backend.logprobs(logits, rows, tokens, top)
    expected_ids, expected = REFERENCE.logprobs(logits, rows, tokens, top)
    assert torch.equal(ids, expected_ids)
    assert_close(values, expected, equal_nan=True)
    _, alone = BASELINE.logprobs(logits, rows[:1], tokens, top)
    assert torch.equal(values[:1], alone)
