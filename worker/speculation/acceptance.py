"""Learns how likely a draft is to be right, from what the sequences went on to say.

Every proposal is scored, whether or not it was verified, so declining to draft costs no knowledge.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from paceline.proto.encoding import MAX_WIDTH
from paceline.worker.speculation.drafters.drafter import Proposal

_UNTRIED_MODEL = 0.7
_CONFIDENCES = (0, 1, 2, 3, 4, 6, 9, 16, 32)  # where each bucket starts
_POSITIONS = (0, 1, 2, 3, 5, 8, 16)
# A sequence that copies and one that composes have little to teach each other.
_FORMS = (0, 0.3, 0.6)
_FORM_MEMORY = 0.95
_ODDS = (-2, -1, 0, 0.5, 1, 1.5, 2, 3, 4, 6)
_PRIOR_TRIALS = 6
_REMEMBERED_TRIALS = 400
_SEQUENCE_MEMORY = 0.97


@dataclass
class _Rate:
    """The chance that a draft is right, given that those before it were."""

    chance: float
    trials: int = _PRIOR_TRIALS

    def observe(self, hit: bool) -> None:
        self.trials = min(self.trials + 1, _REMEMBERED_TRIALS)
        self.chance += ((1 if hit else 0) - self.chance) / self.trials


@dataclass
class Record:
    """How one sequence's proposals of one kind, copies or a model's, have fared."""

    # These proposals are right so far. Each has its rates, its tokens and its next position.
    running: list[tuple[list[_Rate], Sequence[int], int]] = field(default_factory=list)
    form: float = 0  # the share of its recent tokens that were proposed
    hits: float = 0
    expected_hits: float = 0
    trials: float = 0

    @property
    def odds_factor(self) -> float:
        """Says how much better the sequence's odds have been than the shared rates foresaw."""
        misses, expected_misses = self.trials - self.hits, self.trials - self.expected_hits
        return (self.hits + 2) / (self.expected_hits + 2) * (expected_misses + 2) / (misses + 2)


def _by_position(match: int) -> list[_Rate]:
    """Returns the first guesses: a draft is as likely as a match of that length is to go on."""
    rates = [_Rate(1 - 2 / (match + at + 2) if match else _UNTRIED_MODEL) for at in _POSITIONS]
    return [rates[bisect_right(_POSITIONS, position) - 1] for position in range(MAX_WIDTH)]


def _class_of(odds: float) -> int:
    return bisect_right(_ODDS, odds) - 1 if odds > _ODDS[0] else 0


class Acceptance:
    """Keeps the rates that all sequences share, and corrects them by each one's `Record`."""

    def __init__(self) -> None:
        self._rates = {
            recalled: [[_by_position(start) for start in _CONFIDENCES] for _ in _FORMS]
            for recalled in (False, True)
        }
        self._by_odds = [_Rate(1 / (1 + math.exp(-0.25 - start))) for start in _ODDS]
        self._odds_seen = np.array([max(start, 0.5) for start in _ODDS])

    def classes(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Returns each class's share of the drafts that come with odds, and its acceptance."""
        rates = np.array([rate.chance for rate in self._by_odds])
        return self._odds_seen / self._odds_seen.sum(), rates

    def chances(self, record: Record, proposal: Proposal) -> Iterator[float]:
        """Yields, for each draft, the chance that it and all before it are right."""
        rates, factor, chance = self._rates_of(record, proposal), record.odds_factor, 1.0
        for position in range(len(proposal.tokens)):
            if position >= proposal.certain:
                rate = rates[position].chance
                chance *= rate * factor / (rate * factor + 1 - rate)
            yield chance

    def follow(self, record: Record, proposal: Proposal) -> None:
        """Starts to score a proposal against the sequence's coming tokens."""
        if not proposal.tokens or proposal.certain:
            return
        if proposal.odds:
            self._odds_seen *= 1 - len(proposal.odds) / _REMEMBERED_TRIALS
            np.add.at(self._odds_seen, list(map(_class_of, proposal.odds)), 1)
            # Before a model has run, only the positions of its drafts are known.
            self.follow(record, Proposal(proposal.tokens))
        record.running.append((self._rates_of(record, proposal), proposal.tokens, 0))

    def observe(self, record: Record, token: int) -> None:
        """Scores the running proposals against the sequence's next token."""
        record.form *= _FORM_MEMORY
        if not record.running:
            return
        # Overlapping proposals are one piece of evidence on the sequence: only the newest counts.
        rates, tokens, position = record.running[-1]
        record.trials = record.trials * _SEQUENCE_MEMORY + 1
        record.hits *= _SEQUENCE_MEMORY
        if tokens[position] == token:
            record.form += 1 - _FORM_MEMORY
            record.hits += 1
        record.expected_hits = record.expected_hits * _SEQUENCE_MEMORY + rates[position].chance
        running, record.running = record.running, []
        for rates, tokens, position in running:
            rates[position].observe(tokens[position] == token)
            if tokens[position] == token and position + 1 < len(tokens):
                record.running.append((rates, tokens, position + 1))

    def _rates_of(self, record: Record, proposal: Proposal) -> list[_Rate]:
        """Returns at least one rate for each draft."""
        if proposal.odds:
            return [self._by_odds[_class_of(odds)] for odds in proposal.odds]
        form = bisect_right(_FORMS, record.form) - 1 if proposal.confidence else 0
        return self._rates[proposal.recalled][form][
            bisect_right(_CONFIDENCES, proposal.confidence) - 1
        ]
