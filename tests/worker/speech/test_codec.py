"""Frames to audio and back, against transformers' codec."""

import random

import numpy as np
import pytest
import torch

from paceline.worker.speech.vocoder import Vocoder
from paceline.worker.speech.voices import VoiceEncoder, read_clip
from tests.support.clips import clip
from tests.support.higgs import BOC, BOOKS, HiggsOracle

rng = random.Random(0)
VOICE = [rng.choices(range(BOC), k=BOOKS) for _ in range(30)]


@pytest.fixture(scope="module")
def oracle(higgs):
    return HiggsOracle(higgs)


def test_a_chunk_needs_its_context(higgs, oracle):
    vocoder, whole = (
        Vocoder(higgs, torch.device("cpu")),
        oracle.waveform(VOICE)[13 * 960 : 15 * 960],
    )

    def error(context):
        frames = torch.tensor(VOICE[13 - context : 15 + context])
        return (vocoder.decode(frames, context, context) - whole).abs().max()

    assert error(vocoder.context) < 1e-5 < 1e-3 < error(2)


def test_a_clips_codes_are_transformers(higgs, oracle):
    encoder = VoiceEncoder(higgs, torch.device("cpu"))
    for seconds in (2.03, 1.21, 0.2):
        samples = read_clip(clip(seconds))
        theirs = oracle.codec.encode(torch.from_numpy(samples)[None, None]).audio_codes[0].T
        assert len(theirs.unique()) > 10
        assert (encoder.encode(samples, BOOKS) == theirs).float().mean() > 0.99


def test_a_clip_is_mixed_down_and_resampled():
    other = clip(2, 44100, 2, "flac")
    assert np.abs(read_clip(other) - read_clip(clip(2)))[100:-100].max() < 0.01
