"""Under the name that scripts for vLLM import."""

from paceline.cluster.offline.sampling_params import (
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
