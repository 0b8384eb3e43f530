"""Times the loading of a checkpoint that has all DeepSeek-V3's tensors, at a tiny width."""

import json
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.loads import SHAPES, Loads
from benchmarks.rounds import print_header, print_row
from paceline.kernels.cpu.backend import CpuBackend
from paceline.proto.control_pb2 import Launch, Model
from paceline.worker.config.families.registry import read_config
from paceline.worker.config.shards import INDEX, StoredTensor
from paceline.worker.parallel.dispatch import Alone
from paceline.worker.parallel.placement import Placement
from paceline.worker.step.loading import load_model
from paceline.worker.weights import tensors

_WIDTH, _HEADS = 32, 2
_TINY = dict.fromkeys(
    (
        *("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size"),
        *("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    ),
    _WIDTH,
) | dict.fromkeys(("num_attention_heads", "num_key_value_heads"), _HEADS)
# These are each matrix's outputs and inputs, in multiples of the width.
_ATTENTION = {
    "q_a_proj": (1, 1),
    "q_b_proj": (2 * _HEADS, 1),
    "kv_a_proj_with_mqa": (2, 1),
    "kv_b_proj": (2 * _HEADS, 1),
    "o_proj": (1, _HEADS),
}
_NORMS = (
    *("input_layernorm", "post_attention_layernorm"),
    *("self_attn.q_a_layernorm", "self_attn.kv_a_layernorm"),
)
_Named = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class Loading:
    seconds: float
    mapped: list[tuple[str, int]]  # each tensor's name and bytes, each time that it was mapped
    reports: int  # of progress


def _floats(name: str, *shape: int) -> tuple[str, Tensor]:
    return f"{name}.weight", torch.ones(shape, dtype=torch.bfloat16)


def _fp8(name: str, outputs: int = 1, inputs: int = 1) -> _Named:
    yield f"{name}.weight", torch.ones(outputs * _WIDTH, inputs * _WIDTH, dtype=torch.float8_e4m3fn)
    yield f"{name}.weight_scale_inv", torch.ones(1, 1)


def _layer(config: dict[str, Any], index: int) -> _Named:
    yield from (_floats(name, _WIDTH) for name in _NORMS)
    for name, shape in _ATTENTION.items():
        yield from _fp8(f"self_attn.{name}", *shape)
    mlps, experts = ["mlp"], config["n_routed_experts"]
    if index >= config["first_k_dense_replace"]:
        mlps = ["mlp.shared_experts", *(f"mlp.experts.{each}" for each in range(experts))]
        yield _floats("mlp.gate", experts, _WIDTH)
        yield "mlp.gate.e_score_correction_bias", torch.zeros(experts)
    for mlp in mlps:
        for part in "gate", "up", "down":
            yield from _fp8(f"{mlp}.{part}_proj")
    if index == config["num_hidden_layers"]:
        yield from (_floats(name, _WIDTH) for name in ("enorm", "hnorm", "shared_head.norm"))
        yield from (_floats(name, _WIDTH, _WIDTH) for name in ("embed_tokens", "shared_head.head"))
        yield _floats("eh_proj", _WIDTH, 2 * _WIDTH)


def write_narrow_deepseek(folder: Path, **changes: int) -> int:
    """Writes a file for each layer, the MTP layer too. Returns the number of tensors."""
    config = json.loads((SHAPES / "deepseek-v3/config.json").read_text()) | _TINY | changes
    (folder / "config.json").write_text(json.dumps(config))
    tables = (_floats(name, _WIDTH, _WIDTH) for name in ("model.embed_tokens", "lm_head"))
    shard = dict([*tables, _floats("model.norm", _WIDTH)])
    files: dict[str, str] = {}
    for index in range(config["num_hidden_layers"] + 1):
        shard |= {f"model.layers.{index}.{name}": each for name, each in _layer(config, index)}
        save_file(shard, folder / (file := f"model-{index}.safetensors"))
        files |= dict.fromkeys(shard, file)
        shard = {}
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return len(files)


def measure_loading(folder: Path, placement: Placement) -> Loading:
    """Loads one rank. The others need not exist, as loading exchanges nothing."""
    dispatcher, map_tensor = Alone(), tensors.map_tensor
    dispatcher.placement = placement
    mapped: list[tuple[str, int]] = []
    shares: list[float] = []

    def counting(name: str, stored: StoredTensor) -> Tensor:
        mapped.append((name, stored.end - stored.start))
        return map_tensor(name, stored)

    launch, backend = Launch(model=Model(folder=str(folder))), CpuBackend(1)
    with patch.object(tensors, "map_tensor", counting):
        start = time.perf_counter()
        load_model(launch, read_config(folder), backend, dispatcher, shares.append)
        return Loading(time.perf_counter() - start, mapped, len(shares))


def loading(options: Namespace, loads: Loads) -> None:
    print_header(
        "Tensors in the files", "Rank", "Tensors read", "MB read", "Seconds", "µs a tensor read"
    )
    for layers in 17, 32, 61:  # a quarter, a half and all of its layers that have experts
        with tempfile.TemporaryDirectory() as folder:
            count = write_narrow_deepseek(Path(folder), num_hidden_layers=layers)
            for ranks in 1, 8:
                placement = Placement(0, ranks)
                runs = [measure_loading(Path(folder), placement) for _ in range(options.rounds)]
                seconds, mapped = min(run.seconds for run in runs), runs[0].mapped
                print_row(
                    f"{count:,}",
                    f"1 of {ranks}",
                    f"{len(mapped):,}",
                    f"{sum(size for _, size in mapped) / 1e6:.1f}",
                    f"{seconds:.1f}",
                    f"{seconds / len(mapped) * 1e6:.0f}",
                )
