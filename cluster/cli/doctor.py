from typing import Annotated, Any

import typer

from paceline.cluster.cli.options import read_settings
from paceline.cluster.cli.settings_flags import with_settings_flags


@with_settings_flags(
    "ranks",
    "nodes",
    "threads",
    "device",
    "gpu_memory_utilization",
    "load_format",
    "quantization",
    "revision",
    "hf_overrides",
    "speculate",
    "draft_model",
    "draft_revision",
    "max_drafts",
    "prefix_cache",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_tokens",
)
def doctor(
    model: Annotated[
        str | None,
        typer.Argument(help="A hub id, or a folder with a config.json. No weights are downloaded."),
    ] = None,
    **flags: Any,
) -> None:
    """Describe this machine, prove that its kernels are exact, and say whether MODEL fits."""
    settings = read_settings(**flags)
    from paceline.cluster.doctor.examination import examine  # the other commands need no torch

    examine(model, settings)
