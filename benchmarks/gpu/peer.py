"""Times the same loads through transformers' `generate`, untuned and in bf16."""

import time
from typing import Any

import torch
import transformers

from benchmarks.gpu.trial import Trial
from benchmarks.loads import Load
from benchmarks.rounds import print_header, print_row


class _Clock:
    """Notes when each token reaches the host, by which time the device has finished with it."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """`generate` calls it, and there is nothing to flush."""


def time_transformers(trial: Trial) -> None:
    with torch.device(trial.device):
        config = transformers.AutoConfig.from_pretrained(trial.shape)
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval()

    def token_times(load: Load, tokens: int) -> list[float]:
        """Returns when the prompt went in and each token came out, after a run to warm up."""
        ids = torch.tensor(load.prompts, device=trial.device)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        for clock in _Clock(), _Clock():
            model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **lengths)
        return clock.times

    print_header(f"transformers {transformers.__version__}, ms", trial.shape.name)
    tokens = trial.sizes.reply // 8  # it is slow
    for load in trial.one_stream, trial.ten_streams:
        _, first, *_, last = token_times(load, 1 + tokens)
        print_row(load.name, f"{1000 * (last - first) / tokens:.2f}")
    started, first = token_times(trial.prefill, 1)
    print_row(trial.prefill.name, f"{1000 * (first - started):.2f}")
