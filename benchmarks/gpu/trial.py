"""Describes a shape on a device, and the loads that every section puts on it."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.loads import Load
from paceline.worker.config.families.registry import read_config


@dataclass(frozen=True)
class Sizes:
    """These count tokens, except `crowd`, which counts streams."""

    short: int
    medium: int
    long: int
    longest: int
    reply: int
    crowd: int


_ON_A_GPU = Sizes(short=32, medium=2048, long=4096, longest=32768, reply=256, crowd=128)
_ON_A_CPU = Sizes(short=4, medium=16, long=32, longest=64, reply=8, crowd=3)


class Trial:
    def __init__(self, shape: Path, device: str) -> None:
        self.shape, self.device, self.on_gpu = shape, device, device == "cuda"
        self.spec, self._rng = read_config(shape), random.Random(0)
        self.sizes = sizes = _ON_A_GPU if self.on_gpu else _ON_A_CPU
        self.one_stream = self._decoding("1 stream, a token", 1, sizes.short)
        self.ten_streams = self._decoding(
            f"10 streams with {sizes.medium}-token prompts, a token", 10, sizes.medium
        )
        self.prefill = Load(
            f"a {sizes.long}-token prefill", [self.prompt(sizes.long)], 1, 1, "first_token_ms_p50"
        )

    @property
    def flags(self) -> dict[str, Any]:
        """Random weights repeat themselves and rounds repeat prompts, which must not help."""
        unaided = {"speculate": "off", "prefix_cache": False}
        own = {"device": self.device, "ranks": 1, "load_format": "dummy", "kv_cache_tokens": None}
        return unaided | own

    def prompt(self, tokens: int) -> list[int]:
        return self._rng.choices(range(self.spec.vocab_size), k=tokens)

    def best_seconds(self, work: Callable[[], object], tries: int) -> float:
        """Returns the shortest time of so many tries, after one more that warms up."""
        times = []
        for _ in range(1 + tries):
            started = time.perf_counter()
            work()
            self.synchronize()
            times.append(time.perf_counter() - started)
        return min(times[1:])

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def _decoding(self, name: str, streams: int, tokens: int) -> Load:
        prompts = [self.prompt(tokens) for _ in range(streams)]
        return Load(name, prompts, streams, self.sizes.reply, "decode_tokens_per_second")
