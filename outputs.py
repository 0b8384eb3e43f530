"""Under the name that scripts for vLLM import."""

from paceline.cluster.offline.outputs import CompletionOutput, RequestOutput, RequestStateStats

__all__ = ["CompletionOutput", "RequestOutput", "RequestStateStats"]
