"""How much of a step one request may take while another request streams.

On a CPU a step's time grows with its rows, and one request can bring hundreds: many choices, their
drafts, or a prompt. Its share is the rows that take about `_SHARE_SECONDS`, as learned from the
results. A row far into a context counts for more. Who runs when changes no token.

Invariant: a request's first sequence never waits for its share.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from itertools import count

from paceline.proto.control_pb2 import Chunks
from paceline.router.scheduling.sequence import Sequence

_SHARE_SECONDS = 0.25
_FEWEST_PROMPT_ROWS = 4


class Shares:
    """This one sets no limit. For each step, `begin` comes first, and `note` follows each span."""

    def begin(self, running: list[Sequence]) -> set[Sequence]:
        """Returns the decoding sequences that sit this step out."""
        return set()

    def note(self, sequence: Sequence, rows: int) -> None:
        pass

    def prompt_rows(self, sequence: Sequence, wanted: int) -> int:
        return wanted

    def drafts(self, sequence: Sequence, wanted: int) -> int:
        return wanted

    def observe(self, spans: Iterable[tuple[Sequence, int]], seconds: float) -> None:
        """`spans` has the rows that each sequence ran in a step."""


class TimedShares(Shares):
    """A request's choices take turns if they do not all fit its share."""

    def __init__(self, sizes: Chunks) -> None:
        self._least, self._doubling_context = sizes.least_rows, sizes.doubling_context
        self._share = float(self._least)
        self._streams = Counter[Hashable]()  # by party
        self._used: defaultdict[Hashable, float] = defaultdict(float)
        self._turns = count(1)

    def begin(self, running: list[Sequence]) -> set[Sequence]:
        decoding = defaultdict[Hashable, list[Sequence]](list)
        for sequence in running:
            if sequence.allocation and not sequence.allocation.prefill_left:
                decoding[sequence.party].append(sequence)
        self._streams = Counter({party: len(each) for party, each in decoding.items()})
        self._used.clear()
        resting = set()
        for first, *others in decoding.values() if len(decoding) > 1 else ():
            room = self._share - self._weight(first)
            for sequence in sorted(others, key=lambda each: each.last_turn):
                if (room := room - self._weight(sequence)) < 0:
                    resting.add(sequence)
                else:
                    sequence.last_turn = next(self._turns)
        return resting

    def note(self, sequence: Sequence, rows: int) -> None:
        self._used[sequence.party] += rows * self._weight(sequence)

    def prompt_rows(self, sequence: Sequence, wanted: int) -> int:
        if not self._has_bystander(sequence) or sequence.is_catching_up:
            return wanted
        fewest = 0 if self._used[sequence.party] else _FEWEST_PROMPT_ROWS
        return min(wanted, max(self._rows_left(sequence), fewest))

    def drafts(self, sequence: Sequence, wanted: int) -> int:
        streams = self._streams[sequence.party]
        if streams < 2 or not self._has_bystander(sequence):
            return wanted
        return min(wanted, self._rows_left(sequence) // streams)

    def observe(self, spans: Iterable[tuple[Sequence, int]], seconds: float) -> None:
        # A small step's time is mostly that of reading the weights, and says little about a row's.
        rows = sum(count * self._weight(sequence) for sequence, count in spans)
        if rows >= self._least / 2:
            self._share = max(rows * _SHARE_SECONDS / max(seconds, 1e-6), self._least)

    def _has_bystander(self, sequence: Sequence) -> bool:
        return any(party != sequence.party for party in self._streams)

    def _rows_left(self, sequence: Sequence) -> int:
        return max(int((self._share - self._used[sequence.party]) / self._weight(sequence)), 0)

    def _weight(self, sequence: Sequence) -> float:
        """What one of its rows costs, in rows at a context's start."""
        context = sequence.allocation.fewest if sequence.allocation else 0
        return 1 + context / self._doubling_context if self._doubling_context else 1
