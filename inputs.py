"""Offers these names where a script for vLLM expects them, as in `vllm.inputs`."""

from paceline.cluster.offline.prompts import Prompt as PromptType
from paceline.cluster.offline.prompts import TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
