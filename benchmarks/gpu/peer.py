"""The same loads through transformers' `generate` as it comes, in bf16."""

from typing import Any

import torch
import transformers

from benchmarks.gpu.trial import Trial
from benchmarks.loads import Load
from benchmarks.rounds import print_header, print_row


def time_transformers(trial: Trial) -> None:
    with torch.device(trial.device):
        config = transformers.AutoConfig.from_pretrained(trial.shape)
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval()

    def seconds(load: Load, tokens: int) -> float:
        ids = torch.tensor(load.prompts, device=trial.device)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        mask = torch.ones_like(ids)
        return trial.best_seconds(lambda: model.generate(ids, attention_mask=mask, **lengths), 1)

    print_header(f"transformers {transformers.__version__}, ms", trial.shape.name)
    tokens = trial.sizes.reply // 8  # it is slow
    for load in trial.one_stream, trial.ten_streams:
        decoding = seconds(load, 1 + tokens) - seconds(load, 1)
        print_row(load.name, f"{1000 * decoding / tokens:.2f}")
    print_row(trial.prefill.name, f"{1000 * seconds(trial.prefill, 1):.2f}")
