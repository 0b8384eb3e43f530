"""Paceline in a script: `from paceline import LLM, SamplingParams`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.cluster.offline.llm import LLM
    from paceline.cluster.offline.outputs import CompletionOutput, RequestOutput
    from paceline.cluster.offline.prompts import Prompt as PromptType
    from paceline.cluster.offline.prompts import TextPrompt, TokensPrompt
    from paceline.cluster.offline.sampling_params import SamplingParams, StructuredOutputsParams

    __version__: str

__all__ = [
    "LLM",
    "CompletionOutput",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

_SUBMODULES = "inputs", "logprobs", "outputs", "sampling_params"
_HOMES = {
    "LLM": "cluster.offline.llm",
    **dict.fromkeys(["PromptType", "TextPrompt", "TokensPrompt"], "inputs"),
    **dict.fromkeys(["CompletionOutput", "RequestOutput"], "outputs"),
    **dict.fromkeys(["SamplingParams", "StructuredOutputsParams"], "sampling_params"),
}


def __getattr__(name: str) -> Any:
    """On first use, as every router, rank and client imports this module too."""
    if name == "__version__":
        return import_module("importlib.metadata").version("paceline")
    if name in _SUBMODULES:
        return import_module(f"paceline.{name}")
    if name in _HOMES:
        return getattr(import_module(f"paceline.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'paceline' has no attribute {name!r}")
