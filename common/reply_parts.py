"""Tells which part of a reply a token is in. A rank masks by this, and the router reads by it.

A reply is a thinking block, if any, then a fixed head or a few newlines, then the answer.
"""

from typing import NamedTuple

from paceline.proto.control_pb2 import Markers
from paceline.proto.wire_pb2 import (
    THINKING_AHEAD,
    THINKING_CLOSED,
    THINKING_OPEN,
    THINKING_UNSPECIFIED,
    SamplingParameters,
)

Tokens = tuple[int, ...]

MOST_NEWLINES = 2  # tokens; with no bound a model that must not talk would pad for ever
_ANSWER_START = (-1,)  # a stand-in token, with which an opener that must lead the answer begins


class Place(NamedTuple):
    """Where a reply stands between two tokens."""

    thinking: int
    shaped: bool  # a grammar or a required call binds the answer
    newlines: int = 0  # that may yet come before the answer, and are no part of it
    opening: Tokens = _ANSWER_START  # the last tokens, as far as they begin a call's opener
    head: Tokens = ()  # that must yet come before the answer


class ReplyParts:
    """Steps from one `Place` to the next.

    It keeps no state, so going back over a rejected draft is going back to an earlier `Place`.
    """

    def __init__(self, thinking: Markers, call: Markers, parameters: SamplingParameters) -> None:
        self._open, self._close = thinking.open, thinking.close
        self._call = call.open if parameters.grammar_has_calls else None
        self.newlines = tuple(parameters.newline_ids)
        self._head = tuple(parameters.answer_head)
        self._openers = {
            (*_ANSWER_START, *opener.tokens) if opener.leading else tuple(opener.tokens)
            for opener in parameters.call_openers
        }
        self._begun = {each[: end + 1] for each in self._openers for end in range(len(each))}
        self._ends_thinking = frozenset(
            {self._close, self._close if self._call is None else self._call}
        )
        self._starts_openers = frozenset(each[0] for each in self._openers if each[0] >= 0)
        has_rules = bool(parameters.grammar) or parameters.options.require_tool_call
        shaped = has_rules and not self._openers
        self.start = Place(parameters.thinking, shaped, 0 if shaped else MOST_NEWLINES)

    def movers(self, place: Place) -> frozenset[int] | None:
        """Returns the only tokens that `after` would act on here, or None if it may act on any."""
        if place.thinking == THINKING_OPEN:
            return self._ends_thinking
        rests = not (place.shaped or place.newlines or place.opening or place.head)
        return self._starts_openers if rests and place.thinking != THINKING_AHEAD else None

    def after(self, place: Place, token: int) -> tuple[Place, Tokens]:
        """Returns the next place, and what the grammar must read: this token, an opener or none."""
        if place.head:
            return place._replace(head=place.head[1:]), ()
        if place.thinking == THINKING_OPEN:
            if token == self._close:
                return Place(THINKING_CLOSED, place.shaped, MOST_NEWLINES, head=self._head), ()
            if token != self._call:
                return place, ()
        elif place.thinking == THINKING_AHEAD and token == self._open:
            return Place(THINKING_OPEN, place.shaped), ()
        elif place.newlines and token in self.newlines:
            return place._replace(newlines=place.newlines - 1), ()
        if place.shaped:
            return Place(THINKING_CLOSED, shaped=True), (token,)
        opening = (*place.opening, token)
        while opening and opening not in self._begun:
            opening = opening[1:]
        if opening in self._openers:
            return Place(THINKING_CLOSED, shaped=True), tuple(each for each in opening if each >= 0)
        # Only a leading marker opens a thinking block. Later ones are tokens like any other.
        thinking = THINKING_UNSPECIFIED if place.thinking == THINKING_AHEAD else place.thinking
        return Place(thinking, False, 0, opening), ()
