"""Applies the step model to many GPUs, and sets it beside what other servers have published."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import plots
from benchmarks.limits import Machine
from benchmarks.loads import SHAPES
from benchmarks.rounds import print_header, print_row
from benchmarks.routing_model import RecordedRouting
from benchmarks.step_model import Batch, Cluster, Device, Fabric, HostCosts, Link
from paceline.cluster.planning.frontends import frontends_for
from paceline.cluster.planning.gpus import CARDS
from paceline.cluster.planning.hardware import Hardware
from paceline.cluster.planning.limits import fit_limits
from paceline.cluster.planning.settings import Settings
from paceline.common.errors import StartupError
from paceline.worker.config.families.registry import read_config
from paceline.worker.config.layout import Layout
from paceline.worker.config.model import ModelSpec

# These assume 70% of the published speeds of memory, bf16, NVLink and 400 Gb/s for each GPU.
# All the latencies are guesses.
_H100 = Device(Machine(0.7 * 3.35e12, 0.7 * 989e12), 2, kernel_seconds=3e-6, launch_seconds=20e-6)
_H200 = replace(_H100, machine=replace(_H100.machine, bytes_per_second=0.7 * 4.8e12))
_DEVICES = {"H100": _H100, "H800": _H100, "H200": _H200}
_NODE_GPUS = 8
# NCCL runs a ring through each of a node's network cards, and passes the bytes on over NVLink.
_FABRIC = Fabric(Link(15e-6, 0.7 * 450e9), Link(40e-6, 0.7 * 50e9), _NODE_GPUS, 1e-6, _NODE_GPUS)
_FABRICS = {
    "": _FABRIC,
    ", at twice the latency between nodes": replace(
        _FABRIC, between=replace(_FABRIC.between, latency=80e-6), hop_seconds=2e-6
    ),
    ", if rings use one network card a node": replace(_FABRIC, ring_links=1),
}

_GPUS, _FEW, _MANY = (2, 8, 16, 32), 8, 32
_SEQUENCES, _CROWD, _CONTEXT = 32, 256, 1024  # on each GPU, and of each sequence
_PROMPT = _REPLY = 1000  # in TensorRT-LLM's figures
_PROMPTS_IN_A_STEP = 4  # on each home

_QWEN3_235B = {
    **{"num_hidden_layers": 94, "hidden_size": 4096, "num_attention_heads": 64},
    "moe_intermediate_size": 1536,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
_GPT_OSS_120B = {
    **{"num_hidden_layers": 36, "num_local_experts": 128},
    "layer_types": ["sliding_attention", "full_attention"] * 18,
}
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "DeepSeek-V3": ("deepseek-v3", {}),
    "Kimi K2": ("kimi-k2", {}),
    "Qwen3-235B": ("qwen3-30b-a3b", _QWEN3_235B),
    "gpt-oss-120b": ("gpt-oss-20b", _GPT_OSS_120B),
}


class _Published(NamedTuple):
    """Another server's output tokens a second for each GPU."""

    source: str
    model: str
    gpus: int
    card: str
    speed: int
    decoding: Batch | None = None  # on each GPU; None is a server that also reads the prompts


# They are from TensorRT-LLM's perf-overview.md and DeepSeek-R1 guide, LMSYS's posts of 2025-05-05
# and 2025-07-20, and deepseek-ai/open-infra-index.
_LONE_DEEPSEEK = 158  # tokens a second, on 8 H200s
_PUBLISHED = (
    _Published("TensorRT-LLM", "DeepSeek-V3", 8, "H200", 1627),
    _Published("TensorRT-LLM", "Qwen3-235B", 4, "H200", 3288),
    _Published("TensorRT-LLM", "Qwen3-235B", 8, "H100", 1932),
    _Published("TensorRT-LLM", "gpt-oss-120b", 1, "H200", 6868),
    _Published("TensorRT-LLM", "gpt-oss-120b", 4, "H100", 4685),
    _Published("SGLang", "DeepSeek-V3", 72, "H100", 2785, Batch(256, 2000)),
    _Published("SGLang", "Kimi K2", 96, "H200", 3000, Batch(480, 2000)),
    _Published("DeepSeek", "DeepSeek-V3", 144, "H800", 1850, Batch(88, 4989)),
)


@dataclass(frozen=True)
class Predictor:
    hosts: HostCosts
    routing: RecordedRouting
    fabric: Fabric = _FABRIC

    def clusters(self, spec: ModelSpec, gpus: int, card: str = "H100") -> Iterator[Cluster]:
        """Yields every layout whose homes lie within a node, with graphs and without."""
        layouts = [Layout(gpus, size) for size in spec.home_sizes(min(gpus, _NODE_GPUS))]
        if 1 < gpus == layouts[-1].home_ranks:
            layouts.append(Layout(gpus, gpus, slices_experts=True))
        parts = _DEVICES[card], self.fabric, self.hosts, self.routing, frontends_for(gpus)
        for layout in layouts:
            yield from (Cluster(layout, *parts, has_graphs) for has_graphs in (True, False))

    def fastest(self, spec: ModelSpec, gpus: int, batch: Batch, card: str = "H100") -> Cluster:
        return min(self.clusters(spec, gpus, card), key=lambda each: each.step(spec, batch).seconds)

    def speed(self, spec: ModelSpec, gpus: int, on_each: int) -> float:
        batch = Batch(gpus * on_each, _CONTEXT)
        return batch.sequences / self.fastest(spec, gpus, batch).step(spec, batch).seconds


def predict_gpus(predictor: Predictor, plot_folder: Path) -> None:
    spec = read_config(SHAPES / "qwen3-30b-a3b")
    batches = {gpus: Batch(gpus * _SEQUENCES, _CONTEXT) for gpus in _GPUS}
    clusters = {gpus: predictor.fastest(spec, gpus, batch) for gpus, batch in batches.items()}
    steps = [clusters[gpus].step(spec, batch) for gpus, batch in batches.items()]
    print_header(
        f"Predicted, ms a step of {_SEQUENCES} streams a GPU", *(f"{gpus} GPUs" for gpus in _GPUS)
    )
    print_row("the fastest layout", *(f"`{each.flags}`" for each in clusters.values()))
    columns = [
        step.on_ranks | {f"{name}, meanwhile": each for name, each in step.meanwhile.items()}
        for step in steps
    ]
    for part in columns[0]:
        print_row(part, *(f"{column[part] * 1000:.1f}" for column in columns))

    print_header(
        "Predicted, tokens a second", *(f"{gpus} GPUs" for gpus in _GPUS), f"{_MANY} over {_FEW}"
    )
    speeds = {
        f"{on_each} streams a GPU{note}": [
            replace(predictor, fabric=fabric).speed(spec, gpus, on_each) for gpus in _GPUS
        ]
        for note, fabric in _FABRICS.items()
        for on_each in (_SEQUENCES, _CROWD)
    }
    for name, row in speeds.items():
        gain = row[_GPUS.index(_MANY)] / row[_GPUS.index(_FEW)]
        print_row(name, *(f"{each:,.0f}" for each in row), f"{gain:.2f}x")
    lone = Batch(1, _CONTEXT)
    alone = [predictor.fastest(spec, gpus, lone) for gpus in _GPUS]
    cells = (f"{1 / each.step(spec, lone).seconds:.0f}, `{each.flags}`" for each in alone)
    print_row("one stream", *cells, "")
    series = [{name: row} for name, row in list(speeds.items())[:2]]
    plots.lines(
        plot_folder / "ranks.svg", "Qwen3-30B-A3B on H100s: a prediction", "ranks", _GPUS, series
    )


def compare_with_published(predictor: Predictor) -> None:
    """Those servers have faster kernels and exchanges, so a higher figure is the model's error."""
    print_header("Tokens a second for each GPU", "Published", "Predicted here", "Ratio", "With")
    for each in _PUBLISHED:
        spec = _read_model(each.model)
        runs = [
            _run(each, spec, cluster) for cluster in predictor.clusters(spec, each.gpus, each.card)
        ]
        speed, how = max(filter(None, runs))
        name = f"{each.model}, {each.gpus} {each.card}{', decoding only' if each.decoding else ''}"
        figures = f"{each.speed:,} ({each.source})", f"{speed:,.0f}", f"{speed / each.speed:.2f}x"
        print_row(name, *figures, how)
    spec, lone = _read_model("DeepSeek-V3"), Batch(1, _PROMPT)
    cluster = predictor.fastest(spec, _NODE_GPUS, lone, "H200")
    speed = 1 / cluster.step(spec, lone).seconds
    figures = (
        f"{_LONE_DEEPSEEK} (TensorRT-LLM, with MTP)",
        f"{speed:.0f}",
        f"{speed / _LONE_DEEPSEEK:.2f}x",
    )
    print_row("DeepSeek-V3, 8 H200, one stream in all", *figures, f"`{cluster.flags}`, no drafts")


class _Run(NamedTuple):
    speed: float  # for each GPU
    how: str


def _run(published: _Published, spec: ModelSpec, cluster: Cluster) -> _Run | None:
    """Runs as many sequences as they did, or else the default number, as far as the KV fits."""
    layout, hardware = cluster.layout, Hardware(published.gpus, gpu=CARDS[published.card].gpu)
    on_each, context, _ = published.decoding or Batch(_CROWD, _PROMPT + _REPLY // 2)
    room = 0
    with suppress(StartupError):
        room = (
            fit_limits(Settings.model_validate({}), hardware, spec, None, layout).kv_tokens
            // context
        )
    if not (sequences := min(on_each * layout.ranks, room * layout.homes)):
        return None
    token_seconds = cluster.step(spec, Batch(sequences, context)).seconds / sequences
    if not published.decoding:
        prompts = Batch(_PROMPTS_IN_A_STEP * layout.homes, _PROMPT // 2, _PROMPT)
        token_seconds += cluster.step(spec, prompts).seconds / prompts.sequences / _REPLY
    return _Run(1 / token_seconds / layout.ranks, f"`{cluster.flags}`, {sequences:,} streams")


def _read_model(name: str) -> ModelSpec:
    shape, changes = _MODELS[name]
    config = json.loads((SHAPES / shape / "config.json").read_text()) | changes
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return read_config(Path(folder))
