"""One GPU: its two limits, Paceline and transformers, on published shapes with random weights."""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from benchmarks.limits import Machine
from benchmarks.loads import REPLY_TOKENS, SHAPES, Load
from benchmarks.rounds import compare, print_header, print_row
from benchmarks.servers import paceline
from paceline.worker.spec.families.registry import read_config

_TIMED = "granite-3.1-1b-a400m", "qwen3-30b-a3b"
_PROMPT_TOKENS = 32


def _best_seconds(work: Callable[[], object], device: str, tries: int) -> float:
    times = []
    for _ in range(1 + tries):
        started = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def _measure_card(device: str, side: int) -> Machine:
    square = torch.randn(side, side, device=device).bfloat16()
    data = torch.zeros(32 * side * side, dtype=torch.uint8, device=device)
    copy = torch.empty_like(data)
    return Machine(
        20 * data.nbytes / _best_seconds(lambda: [copy.copy_(data) for _ in range(10)], device, 3),
        20 * side**3 / _best_seconds(lambda: [square @ square for _ in range(10)], device, 3),
    )


def _time_transformers(shape: Path, device: str, loads: list[Load]) -> list[float]:
    """`generate` as it comes, in bf16. Its first token is timed apart, like ours."""
    with torch.device(device):
        config = transformers.AutoConfig.from_pretrained(shape)
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    def seconds(load: Load, tokens: int) -> float:
        ids = torch.tensor(load.prompts[: load.streams], device=device)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        mask = torch.ones_like(ids)
        return _best_seconds(lambda: model.generate(ids, attention_mask=mask, **lengths), device, 1)

    decode, batch, prefill = loads
    return [
        (REPLY_TOKENS - 1) / (seconds(decode, REPLY_TOKENS) - seconds(decode, 1)),
        batch.streams * REPLY_TOKENS / seconds(batch, REPLY_TOKENS),
        len(prefill.prompts[0]) / seconds(prefill, 1),
    ]


def _report(shape: Path, device: str, machine: Machine) -> None:
    config, rng = read_config(shape), random.Random(0)

    def prompts(count: int, tokens: int) -> list[list[int]]:
        return [rng.choices(range(config.vocab_size), k=tokens) for _ in range(count)]

    loads = [
        Load("decode", prompts(2, _PROMPT_TOKENS), 1, REPLY_TOKENS, "decode_tokens_per_second"),
        Load("batch", prompts(16, _PROMPT_TOKENS), 16, REPLY_TOKENS, "output_tokens_per_second"),
        Load(
            "prefill", prompts(1, min(4096, config.context - 1)), 1, 1, "prefill_tokens_per_second"
        ),
    ]
    flags = {"device": device, "ranks": 1, "load_format": "dummy", "max_num_seqs": 16}
    with paceline(str(shape), gpu_memory_utilization=0.97, **flags) as server:
        ours = [median(compare({"": server}, load, 3)[""]) for load in loads]
    theirs = _time_transformers(shape, device, loads)
    print_header(shape.name, "Paceline", "transformers", "Ratio", "Limit", "Share of limit")
    for load, us, them in zip(loads, ours, theirs, strict=True):
        limit = machine.tokens_per_second(config, load)
        cells = f"{us:.0f}", f"{them:.0f}", f"{us / them:.1f}x", f"{limit:.0f}", f"{us / limit:.0%}"
        print_row(load.name, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", type=Path, default=[SHAPES / name for name in _TIMED])
    parser.add_argument("--device", default="cuda", help="cpu only shows that this script runs")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    machine = _measure_card(options.device, 8192 if on_gpu else 128)
    print(
        f"{torch.cuda.get_device_name() if on_gpu else 'The CPU'} copies "
        f"{machine.bytes_per_second / 1e9:.0f} GB/s and multiplies "
        f"{machine.operations_per_second / 1e12:.0f} TFLOP/s. Tokens a second:"
    )
    for shape in options.shapes:
        torch.cuda.empty_cache()
        if on_gpu and read_config(shape).weight_bytes(1) > 0.85 * torch.cuda.mem_get_info()[0]:
            print(f"\n{shape.name} does not fit this card.")
        else:
            _report(shape, options.device, machine)


if __name__ == "__main__":
    main()
