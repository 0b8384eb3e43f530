"""Compiles grammars, within limits on their work. The router tries each, and a rank repeats it."""

from functools import cached_property
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from paceline.common.errors import StartupError
from paceline.common.vocabulary import tokenizer_description
from paceline.proto.control_pb2 import Model

SMALL_GRAMMAR_CHARACTERS = 8192  # up to this, it does not queue behind larger ones
_LEAST_OPEN_RULES, _MOST_OPEN_RULES = 512, 2000
_TOO_AMBIGUOUS = "it is too ambiguous, too wide or too deeply right-recursive"
_TOO_INTRICATE = "its patterns are too complex"
# By a part of llguidance's own words.
_CAUSES = {
    "NoExtensionBias": "no text can match it",
    "Current row has": f"{_TOO_AMBIGUOUS}: it passed the limit on rules open at once",
    "Too many items": f"{_TOO_AMBIGUOUS}: it passed the limit on the parser's work for one token",
    "too many expressions": f"{_TOO_INTRICATE}: they passed the limit on work for one token",
    "too many states": f"{_TOO_INTRICATE}: they passed the limit on the lexer's states",
    "fuel": f"{_TOO_INTRICATE}: they passed the limit on work for compiling",
    "lexer configuration": f"{_TOO_INTRICATE}: they passed the limit on work for compiling",
}


class GrammarError(Exception):
    """A grammar cannot be compiled, or cannot go on."""


def matcher_error(matcher: LLMatcher) -> GrammarError:
    said = " ".join(matcher.get_error().replace("<non-verbose/>", "").split())
    # Errors of syntax quote the grammar, on later lines.
    headline = matcher.get_error().partition("\n")[0]
    return GrammarError(next((_CAUSES[part] for part in _CAUSES if part in headline), said[:400]))


def _limits(source: str) -> LLParserLimits:
    # A token can cost the cube of the open rules. Only ambiguity or depth opens many more than
    # the grammar has, so a short one is stopped while its tokens are still cheap.
    open_rules = min(_LEAST_OPEN_RULES + len(source) // 2, _MOST_OPEN_RULES)
    return LLParserLimits(
        max_items_in_row=open_rules,
        step_max_items=100 * open_rules,
        initial_lexer_fuel=1_000_000,
        step_lexer_fuel=200_000,
        max_lexer_states=250_000,
        max_grammar_size=500_000,
        verbose_errors=False,
    )


class GrammarCompiler:
    """Compiles grammars for one model's vocabulary."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        model = self._model
        try:
            description = tokenizer_description(Path(model.folder))
            return LLTokenizer(description.lstrip(), model.vocab_size, list(model.eos_ids) or None)
        except (StartupError, ValueError) as error:
            raise GrammarError(f"grammars cannot use this model's tokenizer: {error}") from None

    def compile(self, source: str) -> LLMatcher:
        """Returns a matcher with the costly part of its first step done. It releases the GIL."""
        matcher = LLMatcher(self.tokenizer, source, log_level=0, limits=_limits(source))
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            raise matcher_error(matcher)
        return matcher
