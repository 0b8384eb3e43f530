"""Offers these names where a script for vLLM expects them, as in `vllm.logprobs`."""

from paceline.cluster.offline.outputs import Logprob, PromptLogprobs, SampleLogprobs

__all__ = ["Logprob", "PromptLogprobs", "SampleLogprobs"]
