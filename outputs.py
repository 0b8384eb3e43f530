"""Offers these names where a script for vLLM expects them, as in `vllm.outputs`."""

from paceline.cluster.offline.outputs import CompletionOutput, RequestOutput, RequestStateStats

__all__ = ["CompletionOutput", "RequestOutput", "RequestStateStats"]
