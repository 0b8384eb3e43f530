"""Says which tokens are legal next.

The rules are min_tokens, the thinking block, a required tool call, a grammar, allowed token ids
and bad words.

Invariant: `state` is a function of the sequence's tokens, and restoring an earlier one undoes
everything since, the grammar included. `allows` and `mask` always agree.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from paceline.common.reply_parts import Place, ReplyParts, Tokens
from paceline.kernels.interface.transfers import Array
from paceline.proto.control_pb2 import Model
from paceline.proto.inference_pb2 import TokenIds
from paceline.proto.wire_pb2 import (
    THINKING_AHEAD,
    THINKING_CLOSED,
    THINKING_OPEN,
    THINKING_UNSPECIFIED,
    SamplingParameters,
)
from paceline.worker.sampling.grammar import Grammar


class _BadWords:
    """Bars the token that would complete a bad word.

    Its state is `begun`, which holds the ends of the reply that are the start of a word.
    """

    def __init__(self, words: Iterable[TokenIds]) -> None:
        self._last_after = defaultdict[Tokens, list[int]](list)
        for word in (tuple(each.ids) for each in words):
            self._last_after[word[:-1]].append(word[-1])
        self._starts = {head[:end] for head in self._last_after for end in range(1, len(head) + 1)}

    def after(self, begun: tuple[Tokens, ...], token: int) -> tuple[Tokens, ...]:
        return tuple(
            longer for start in ((), *begun) if (longer := (*start, token)) in self._starts
        )

    def barred(self, begun: tuple[Tokens, ...]) -> Tokens:
        return tuple(token for start in ((), *begun) for token in self._last_after.get(start, ()))


class ConstraintState(NamedTuple):
    """All that the rules remember of a reply so far."""

    place: Place
    owes_call: bool
    made: int = 0  # tokens of the reply
    thought: int = 0  # those inside the thinking block
    parsed: int = 0  # those that the grammar has consumed
    complete: bool = False
    begun: tuple[Tokens, ...] = ()  # the state of the bad words


class _Legal(NamedTuple):
    """The legal tokens are those of `base` and `plus`, without those of `less`."""

    base: bool | Grammar  # every token, no token, or what a grammar allows
    plus: Tokens = ()
    less: Tokens = ()


class Constraints:
    """Follows one reply through all of its request's rules."""

    def __init__(self, model: Model, parameters: SamplingParameters) -> None:
        options = parameters.options
        self.grammar: Grammar | None = None
        self._parts = ReplyParts(model.thinking, model.tool_call, parameters)
        self.state = ConstraintState(self._parts.start, options.require_tool_call)
        self._words = -(-model.vocab_size // 32)
        self._eos = tuple(model.eos_ids)
        self._enders = (*self._eos, *options.stop_token_ids)
        self._min_tokens = options.min_tokens
        has_budget = options.HasField("thinking_token_budget")
        self._budget = options.thinking_token_budget if has_budget else None
        self._open, self._close = model.thinking.open, model.thinking.close
        thinks = model.HasField("thinking") and parameters.thinking != THINKING_UNSPECIFIED
        self._markers = (self._open, self._close) if thinks else ()
        self._call = model.tool_call.open
        allowed = options.allowed_token_ids
        self._allowed = _mask_of(self._words, allowed) if allowed else None
        self._bad_words = _BadWords(parameters.bad_words) if parameters.bad_words else None
        # Any token outside this set is legal, and is only counted. None means that all matter.
        self.notable = self._find_notable()

    def bind(self, grammar: Grammar) -> None:
        """Takes the request's grammar, which is compiled on a thread, before the first token."""
        self.grammar = grammar

    def advance(self, token: int) -> None:
        place, owes_call, made, thought, parsed, complete, begun = self.state
        if place.thinking == THINKING_OPEN:
            thought += 1
        if self.notable is not None and token not in self.notable:
            self.state = ConstraintState(place, owes_call, made + 1, thought, parsed, complete)
            return
        place, answer = self._parts.after(place, token)
        if answer and owes_call:
            owes_call = False
        elif answer and self.grammar:
            complete = token in self._eos
            if not complete:
                for each in answer:
                    self.grammar.advance(each)
                parsed += len(answer)
                complete = made + 1 >= self._min_tokens and self.grammar.is_complete()
        if self._bad_words:
            begun = self._bad_words.after(begun, token)
        self.state = ConstraintState(place, owes_call, made + 1, thought, parsed, complete, begun)
        self.notable = self._find_notable()

    def roll_back(self, state: ConstraintState) -> None:
        if state is not self.state:
            self.state = state
            self.notable = self._find_notable()
        if self.grammar:
            self.grammar.roll_back(state.parsed)

    def allows(self, token: int) -> bool:
        if self.notable is not None and token not in self.notable:
            return True
        base, plus, less = self._legal()
        if token in less or not (self._allowed is None or _has_bit(self._allowed, token)):
            return False
        return token in plus or (base if isinstance(base, bool) else base.allows(token))

    def mask(self) -> Array | None:
        """Returns None if every token is legal. Equal masks are often the same array."""
        mask, allowed = self._mask_by_rules(), self._allowed
        if allowed is None:
            return mask
        return allowed if mask is None else mask & allowed

    def _mask_by_rules(self) -> Array | None:
        base, plus, less = self._legal()
        if not isinstance(base, bool):
            return _with_bits(base.mask()[: self._words], plus, less)
        return None if base and not less else _fixed_mask(self._words, base, plus, less)

    def forced_tokens(self) -> Sequence[int]:
        if self.notable is not None:
            return ()
        base, plus, _ = self._legal()
        if base is False and len(plus) == 1:
            return plus
        return () if isinstance(base, bool) or plus else base.forced_tokens()

    def _find_notable(self) -> frozenset[int] | None:
        state = self.state
        has_budget = self._budget is not None and state.place.thinking == THINKING_OPEN
        has_lists = self._allowed is not None or self._bad_words
        if has_budget or has_lists or state.made < self._min_tokens:
            return None
        if (movers := self._parts.movers(state.place)) is None:
            return None
        base, _, less = self._legal()
        return movers.union(less) if base is True else None

    def _legal(self) -> _Legal:
        legal = self._legal_by_place()
        if self._bad_words is None:
            return legal
        return legal._replace(less=legal.less + self._bad_words.barred(self.state.begun))

    def _legal_by_place(self) -> _Legal:
        state, place, grammar = self.state, self.state.place, self.grammar
        less = self._enders if state.made < self._min_tokens else ()
        if place.thinking == THINKING_OPEN:
            if state.thought == self._budget:
                return _Legal(False, (self._close,))
            return _Legal(True, less=self._enders if place.shaped else less)
        if place.head:
            return _Legal(False, place.head[:1])
        plus: Tokens = (self._open,) if place.thinking == THINKING_AHEAD else ()
        plus += self._parts.newlines if place.newlines else ()
        if state.owes_call:
            return _Legal(False, (*plus, self._call))
        less += self._markers if place.thinking == THINKING_CLOSED else ()
        if grammar is None or not place.shaped:
            return _Legal(True, less=less)
        if grammar.may_end():
            return _Legal(grammar, plus + self._eos, less)
        return _Legal(grammar, plus, less + self._eos)


def _mask_of(words: int, tokens: Sequence[int]) -> Array:
    bits = np.zeros(32 * words, bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


def _has_bit(mask: Array, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


def _with_bits(base: Array, plus: Tokens, less: Tokens) -> Array:
    mask = base.copy()
    for token in plus:
        mask[token // 32] |= 1 << token % 32
    for token in less:
        mask[token // 32] &= 0xFFFFFFFF ^ 1 << token % 32
    return mask


@lru_cache(256)
def _fixed_mask(words: int, base: bool, plus: Tokens, less: Tokens) -> Array:
    return _with_bits(np.full(words, 0xFFFFFFFF if base else 0, np.uint32), plus, less)
