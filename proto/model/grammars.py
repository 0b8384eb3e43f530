"""Compiling a grammar, which the router tries and rank 0 then repeats."""

from functools import cached_property
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from paceline.proto.control_pb2 import Model
from paceline.proto.model.files import read_text
from paceline.proto.system.errors import StartupError

CACHED_GRAMMARS = 64


class GrammarError(Exception):
    """A grammar cannot be compiled, or cannot go on."""


def matcher_error(matcher: LLMatcher) -> GrammarError:
    words = matcher.get_error().replace("<non-verbose/>", "").split()
    return GrammarError(" ".join(words).replace("NoExtensionBias", "no text can match it")[:400])


class GrammarCompiler:
    """For one model's vocabulary."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        model = self._model
        try:
            description = read_text(Path(model.folder) / "tokenizer.json")
            return LLTokenizer(description.lstrip(), model.vocab_size, list(model.eos_ids) or None)
        except (StartupError, ValueError) as error:
            raise GrammarError(f"grammars cannot use this model's tokenizer: {error}") from None

    def compile(self, source: str) -> LLMatcher:
        """A matcher that has done the costly part of its first step. It releases the GIL."""
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.tokenizer, source, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            raise matcher_error(matcher)
        return matcher
