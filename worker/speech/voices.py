"""Turns a clip of a voice into frames of codes. It needs the `voice` extra."""

import io
import math
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch
from torch import Tensor
from torch.nn import functional
from transformers import HubertConfig, HubertModel

from paceline.common.errors import StartupError
from paceline.kernels.interface.transfers import Array
from paceline.proto.tokens import SAMPLE_RATE
from paceline.worker.speech.vocoder import CodecLayers

MAX_CLIP_SECONDS = 30
_RATES = range(4_000, 192_001)
_MOST_CHANNELS = 8
_HUBERT_RATE, _HUBERT_HOP, _HUBERT_HEAD_SIZE = 16_000, 320, 64
_PARTS = ("quantizer.", "fc.", "acoustic_encoder.", "encoder_semantic.", "semantic_model.")


class BadClip(Exception):
    """The clip cannot be used. The message is a sentence without its subject."""


def read_clip(data: bytes) -> Array:
    """Returns mono samples at the codec's rate, padded to the second that the encoder needs."""
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            rate = file.samplerate
            if rate not in _RATES or file.channels > _MOST_CHANNELS:
                raise BadClip(f"has {file.channels} channel(s) at {rate} Hz, which is unsupported")
            # Its header may be wrong about its length.
            samples = file.read(MAX_CLIP_SECONDS * rate + 1, "float32", always_2d=True)
    except soundfile.SoundFileError:
        raise BadClip("is not a readable WAV, FLAC, MP3 or Ogg file") from None
    if len(samples) > MAX_CLIP_SECONDS * rate:
        raise BadClip(f"is longer than {MAX_CLIP_SECONDS} seconds")
    if not len(samples) or not np.isfinite(samples).all():
        raise BadClip("is empty, or has samples that are not finite")
    mono = soxr.resample(samples.clip(-1, 1).mean(1), rate, SAMPLE_RATE)
    return np.pad(mono, (0, max(SAMPLE_RATE - len(mono), 0)))


class VoiceEncoder:
    """The codec's encoder, which joins a clip's sound with HuBERT's reading of its meaning."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        layers = self._layers = CodecLayers(folder, _PARTS, device)
        self._hubert = _load_hubert(layers)
        count = layers.count("acoustic_encoder.block.")
        blocks = (f"acoustic_encoder.block.{index}" for index in range(count))
        self._blocks = {block: layers.stride(f"{block}.conv1") for block in blocks}
        self._hop = math.prod(self._blocks.values())

    def encode(self, samples: Array, codebooks: int) -> Tensor:
        """Returns codes of shape `[time, codebooks]`."""
        layers, meaning = self._layers, self._meaning(samples)
        wave = torch.from_numpy(samples).to(layers.device)[None]
        if (sound := self._sound(wave)).shape[1] != meaning.shape[1]:
            sound = self._sound(functional.pad(wave, (self._hop // 2, self._hop // 2)))
        frames = min(sound.shape[1], meaning.shape[1])
        rest, codes = layers.linear("fc", torch.cat([sound[:, :frames], meaning[:, :frames]]).T), []
        for index in range(codebooks):
            near = layers.linear(f"quantizer.quantizers.{index}.project_in", rest)
            codes.append(torch.cdist(near, layers.codebook(index)).argmin(1))
            rest = rest - layers.look_up(index, codes[-1])
        return torch.stack(codes, 1)

    def _sound(self, wave: Tensor) -> Tensor:
        layers = self._layers
        x = layers.conv("acoustic_encoder.conv1", wave)
        for block, stride in self._blocks.items():
            x = layers.snake(f"{block}.snake1", layers.residual_units(block, x))
            weights = layers[f"{block}.conv1.weight"], layers[f"{block}.conv1.bias"]
            x = functional.conv1d(x, *weights, stride, -(-stride // 2))
        return layers.conv("acoustic_encoder.conv2", layers.snake("acoustic_encoder.snake1", x))

    def _meaning(self, samples: Array) -> Tensor:
        layers = self._layers
        wave = np.pad(soxr.resample(samples, SAMPLE_RATE, _HUBERT_RATE), _HUBERT_HOP // 2)
        heard = self._hubert(
            torch.from_numpy(wave).to(layers.device)[None], output_hidden_states=True
        )
        every = max(self._hop * _HUBERT_RATE // SAMPLE_RATE // _HUBERT_HOP, 1)
        x = layers.conv("encoder_semantic.conv", torch.cat(heard.hidden_states).mean(0)[::every].T)
        for index in range(layers.count("encoder_semantic.conv_blocks.")):
            block = f"encoder_semantic.conv_blocks.{index}"
            for number in range(layers.count(f"{block}.res_units.")):
                unit = f"{block}.res_units.{number}"
                wide = layers.conv(f"{unit}.conv1", functional.elu(x))
                x = x + layers.conv(f"{unit}.conv2", functional.elu(wide))
            x = layers.conv(f"{block}.conv", x)
        return x


def _load_hubert(layers: CodecLayers) -> torch.nn.Module:
    prefix = "semantic_model."
    inner, size = layers[f"{prefix}encoder.layers.0.feed_forward.intermediate_dense.weight"].shape
    width = len(layers[f"{prefix}feature_extractor.conv_layers.0.conv.weight"])
    config = HubertConfig(
        hidden_size=size,
        intermediate_size=inner,
        num_hidden_layers=layers.count(f"{prefix}encoder.layers."),
        num_attention_heads=size // _HUBERT_HEAD_SIZE,
        conv_dim=(width,) * 7,
        mask_time_prob=0.0,
    )
    names = [name for name in layers.tensors if name.startswith(prefix)]
    weights = {name.removeprefix(prefix): layers.tensors.pop(name) for name in names}
    weights.pop("masked_spec_embed", None)
    model: torch.nn.Module = HubertModel(config)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise StartupError(
            f"the codec's HuBERT does not fit: {' '.join(str(error).split()):.300}"
        ) from None
    return model.to(layers.device).eval()
