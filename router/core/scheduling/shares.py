"""Limits how much of a step one request may take while another request streams.

On a CPU a step's time grows with its rows, and one request can bring hundreds: many choices, their
drafts, or a prompt. Its share is the rows that take about `_SHARE_SECONDS`, as learned from the
results. A row far into a context counts for more. Who runs when changes no token.

Invariant: a request's first sequence never waits for its share.
"""

from bisect import insort
from collections.abc import Hashable, Iterator
from itertools import count
from typing import NamedTuple

from paceline.proto.control_pb2 import Chunks
from paceline.router.core.cache.allocation import Allocation
from paceline.router.core.scheduling.sequence import BY_PLACE, Sequence

_SHARE_SECONDS = 0.25
_FEWEST_PROMPT_ROWS = 4


class StepCost(NamedTuple):
    """What a step ran, and how long that took."""

    rows: int
    context: int  # This adds up, for every row, the positions that came before it.
    seconds: float


class Shares:
    """This one sets no limit. For each step, `begin` comes first, and `note` follows each chunk."""

    def join(self, sequence: Sequence) -> None:
        """Hears that a sequence has started to run."""

    def leave(self, sequence: Sequence) -> None:
        """Hears that it has stopped."""

    def begin(self, streams: int) -> list[int]:
        """`streams` sequences have read their prompts. Returns the slots that sit this step out."""
        return []

    def note(self, sequence: Sequence, rows: int) -> None:
        """Hears that a sequence has been given so many rows of its prompt."""

    def prompt_rows(self, sequence: Sequence, wanted: int) -> int:
        return wanted

    def draft_limits(self) -> Iterator[tuple[Allocation, int]]:
        """Yields the slots whose drafts the shares limit, each with its limit."""
        yield from ()

    def observe(self, cost: StepCost) -> None:
        """Learns from a step that has ended."""


class _Use:
    """One request's part in the step that is being planned."""

    def __init__(self, streams: list[Sequence], *, has_bystander: bool) -> None:
        self.streams, self.has_bystander = streams, has_bystander
        self.rows = 0.0  # They are weighted by their contexts.


class TimedShares(Shares):
    """A request's choices take turns if they do not all fit its share."""

    def __init__(self, sizes: Chunks) -> None:
        self._least, self._doubling_context = sizes.least_rows, sizes.doubling_context
        self._share = float(self._least)
        self._running: dict[Hashable, list[Sequence]] = {}  # They are kept by request.
        self._crowds: set[Hashable] = set()  # These requests have several sequences running.
        self._uses: dict[Hashable, _Use] = {}
        self._streams, self._turns = 0, count(1)

    def join(self, sequence: Sequence) -> None:
        insort(members := self._running.setdefault(sequence.party, []), sequence, key=BY_PLACE)
        if len(members) > 1:
            self._crowds.add(sequence.party)

    def leave(self, sequence: Sequence) -> None:
        (members := self._running[sequence.party]).remove(sequence)
        if len(members) < 2:
            self._crowds.discard(sequence.party)
        if not members:
            del self._running[sequence.party]

    def begin(self, streams: int) -> list[int]:
        self._streams, self._uses, resting = streams, {}, []
        for use in map(self._use_of, self._crowds):
            if use.has_bystander and use.streams:
                first, *others = use.streams
                use.rows, room = self._weight(first), self._share - self._weight(first)
                for sequence in sorted(others, key=lambda each: each.last_turn):
                    assert sequence.allocation
                    if (room := room - self._weight(sequence)) < 0:
                        resting.append(sequence.allocation.slot)
                    else:
                        sequence.last_turn, use.rows = next(self._turns), self._share - room
        return resting

    def note(self, sequence: Sequence, rows: int) -> None:
        self._use_of(sequence.party).rows += rows * self._weight(sequence)

    def prompt_rows(self, sequence: Sequence, wanted: int) -> int:
        use = self._use_of(sequence.party)
        if not use.has_bystander or sequence.is_catching_up:
            return wanted
        fewest = 0 if use.rows else _FEWEST_PROMPT_ROWS
        return min(wanted, max(self._rows_left(use, sequence), fewest))

    def draft_limits(self) -> Iterator[tuple[Allocation, int]]:
        for use in self._uses.values():
            if len(use.streams) > 1 and use.has_bystander:
                for each in use.streams:
                    if each.allocation:
                        yield each.allocation, self._rows_left(use, each) // len(use.streams)

    def observe(self, cost: StepCost) -> None:
        # A small step's time is mostly that of reading the weights, and says little about a row's.
        rows = cost.rows + (cost.context / self._doubling_context if self._doubling_context else 0)
        if rows >= self._least / 2:
            self._share = max(rows * _SHARE_SECONDS / max(cost.seconds, 1e-6), self._least)

    def _use_of(self, party: Hashable) -> _Use:
        if (use := self._uses.get(party)) is None:
            members = self._running.get(party, ())
            streams = [s for s in members if s.allocation and not s.allocation.prefill_left]
            use = self._uses[party] = _Use(streams, has_bystander=self._streams > len(streams))
            use.rows = sum(map(self._weight, streams[:1]))
        return use

    def _rows_left(self, use: _Use, sequence: Sequence) -> int:
        return max(int((self._share - use.rows) / self._weight(sequence)), 0)

    def _weight(self, sequence: Sequence) -> float:
        """Returns what one of its rows costs, in rows at a context's start."""
        context = sequence.allocation.fewest if sequence.allocation else 0
        return 1 + context / self._doubling_context if self._doubling_context else 1
