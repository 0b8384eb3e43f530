"""Under the name that scripts for vLLM import."""

from paceline.cluster.offline.prompts import Prompt as PromptType
from paceline.cluster.offline.prompts import TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
