"""Under the name that scripts for vLLM import."""

from paceline.cluster.offline.outputs import Logprob, PromptLogprobs, SampleLogprobs

__all__ = ["Logprob", "PromptLogprobs", "SampleLogprobs"]
