"""Measures the machine's bandwidth and arithmetic, and works out the roofline of a model."""

import time
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from functools import partial

import torch

from benchmarks.loads import Load
from paceline.kernels.cpu import _native
from paceline.kernels.cpu.arena import huge_zeros
from paceline.kernels.interface.formats import BF16, WeightFormat
from paceline.worker.config.layers import DenseSpec, ExpertsSpec, LayerSpec
from paceline.worker.config.model import ModelSpec

_READ_FLOATS = 1 << 28  # a gibibyte, far more than any cache
_TRIES = 3


def layer_sizes(layer: LayerSpec, hidden: int) -> tuple[int, int, int, int]:
    """Counts the weights of its mixer and of one expert, its experts, and those that a row uses."""
    mixer, mlp = layer.blocks
    assert isinstance(mlp, DenseSpec | ExpertsSpec)
    counts = (mlp.experts, mlp.routing.top_k) if isinstance(mlp, ExpertsSpec) else (1, 1)
    return mixer.weight_count(hidden), 3 * mlp.inner_size * hidden, *counts


def held_bytes(kind: WeightFormat) -> float:
    """Returns the bytes that a CPU holds for each weight, where bf16 takes 12 bits."""
    return 1.5 if kind == BF16 else kind.bytes_per_weight


def chance_woken(share: float, rows: int) -> float:
    """Returns the chance that an expert is used, if each row picks that share at random."""
    return 1 - (1 - share) ** rows


@dataclass(frozen=True)
class Machine:
    bytes_per_second: float
    operations_per_second: float

    def tokens_per_second(self, config: ModelSpec, load: Load) -> float:
        """Returns the most that the load's figure could be."""
        step = partial(self.step_seconds, config)
        prompt_tokens, streams = sum(map(len, load.prompts)), load.streams
        if load.max_tokens == 1:
            return prompt_tokens / step(prompt_tokens, 1)
        if load.figure == "decode_tokens_per_second":
            return 1 / step(1, 1)
        seconds = step(prompt_tokens, streams) + (load.max_tokens - 1) * step(streams, streams)
        return streams * load.max_tokens / seconds

    def step_seconds(self, config: ModelSpec, rows: int, output_rows: int) -> float:
        """Returns the time to read the weights or to multiply them, whichever is longer.

        It leaves out attention.
        """
        head = config.vocab_size * config.hidden_size
        weights, products = held_bytes(config.weights.of_tables) * head, output_rows * head
        for index, layer in enumerate(config.layers):
            mixer, expert, experts, top_k = layer_sizes(layer, config.hidden_size)
            woken = experts * chance_woken(top_k / experts, rows)
            weights += held_bytes(config.weights.of_part(index, layer.mixers[0].module)) * mixer
            weights += held_bytes(config.weights.of_layers) * woken * expert
            products += rows * (mixer + top_k * expert)
        return max(weights / self.bytes_per_second, 2 * products / self.operations_per_second)


class Probe:
    """Samples the limits. On a shared machine they drift, so it takes turns with the servers."""

    def __init__(self, threads: int, kind: WeightFormat = BF16) -> None:
        self._runner = _native.Runner(_native.instruction_sets()[0], threads)
        self._data = huge_zeros(4 * _READ_FLOATS).view(torch.float32).fill_(1)
        self._tasks, self._kind = 8 * threads, kind
        self.samples: list[Machine] = []

    def sample(self, kind: WeightFormat | None = None, tries: int = _TRIES) -> None:
        layout = _native.layout_number((kind or self._kind).name)
        for _ in range(tries):
            started = time.perf_counter()
            self._runner.probe_read(self._data.data_ptr(), _READ_FLOATS)
            read = time.perf_counter()
            done = self._runner.probe_multiply(self._tasks, layout)
            speeds = self._data.nbytes / (read - started), done / (time.perf_counter() - read)
            self.samples.append(Machine(*speeds))


def summarise(samples: list[Machine], pick: Callable[[Iterable[float]], float]) -> Machine:
    return Machine(*(pick(column) for column in zip(*map(astuple, samples), strict=True)))
