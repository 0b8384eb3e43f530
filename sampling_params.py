"""Offers these names where a script for vLLM expects them, as in `vllm.sampling_params`."""

from paceline.cluster.offline.sampling_params import (
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
