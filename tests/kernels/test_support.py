"""Processed logprobs have the sampler's support, to the last token."""

import numpy as np
import pytest
import torch

from paceline.kernels.cpu.backend import CpuBackend
from paceline.kernels.interface import filtering
from paceline.kernels.interface.backend import Sampling
from paceline.proto.inference_pb2 import GenerateRequest

SIZE = 200


def lucky_key(token):
    """With it the token's noise bits are 0, so it wins any race that it is in."""
    return -token * 0x9E3779B9 % 2**32


def drawable(backend, logits, options):
    sampling = Sampling(
        torch.tensor([[options.temperature, options.top_p, options.min_p]] * SIZE),
        torch.full((SIZE,), options.top_k, dtype=torch.int32),
        torch.tensor(list(map(lucky_key, range(SIZE)))),
    )
    return backend.sample(logits.repeat(SIZE, 1), sampling) == torch.arange(SIZE)


def disagreements():
    """Over filters that fall within an ulp of a token's own weight or share."""
    backend, rng, count = CpuBackend(1), np.random.default_rng(0), 0
    for case in range(100):
        logits = torch.from_numpy(rng.normal(size=SIZE).round(1 + case % 5).astype("f4"))
        logits[rng.integers(SIZE, size=5)] = -torch.inf
        weights = ((logits - logits.max()) / 0.9).exp().sort(descending=True).values
        at = int(rng.integers(1, 50))
        for rule in (
            {"min_p": weights[at]},
            {"top_p": weights[:at].sum() / weights.sum()},
            {"top_k": 60, "top_p": weights[:at].sum() / weights[:60].sum(), "min_p": 0.001},
            {"top_k": at},
        ):
            options = GenerateRequest(**{"temperature": 0.9, "top_p": 1} | rule)
            kept = filtering.by_sorting(backend, logits, options, None).isfinite()
            count += not kept.equal(drawable(backend, logits, options))
    return count


@pytest.mark.parametrize("exp", [filtering.samplers_exp, torch.exp])
def test_the_support_is_the_samplers_only_with_its_own_exp(exp, monkeypatch):
    monkeypatch.setattr(filtering, "samplers_exp", exp)
    assert (disagreements() > 0) == (exp is torch.exp)


def test_the_cpus_selection_has_the_bits_of_a_sort(backend):
    rng = np.random.default_rng(1)
    for case in range(150):
        size = int(rng.choice([1, 7, 64, 65, 1024, 3001]))
        logits = rng.normal(size=size, scale=rng.choice([0.1, 3, 40])).round(case % 4)
        logits = torch.from_numpy(logits.astype("f4"))
        logits[rng.integers(size, size=size // int(rng.choice([2, 50])))] = -torch.inf
        options = GenerateRequest(
            temperature=rng.choice([0, 0.2, 1, 9]),
            top_p=rng.choice([1e-9, 0.5, 0.9, 0.9999, 1]),
            min_p=rng.choice([0, 0, 0.02, 1]),
            top_k=min(rng.choice([0, 0, 2, 100]), size),
        )
        expected = filtering.by_sorting(backend, logits, options, None)
        found = backend.processed_logits(logits, options, None)
        assert found.view(torch.int32).equal(expected.view(torch.int32)), case
