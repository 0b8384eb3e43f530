"""How many rows a step gives to prompts, and to any one request, so that streams keep flowing.

How many rows of prompts a step may take, so that the replies beside them keep flowing.

It aims a step at a few times the length of one that only decodes, and learns both from the
results. A chunk's size changes no token.

How many rows of a prompt one step takes. A chunk's size changes no token.

How much of a step one request may take while another request streams.

On a CPU a step's time grows with its rows, and one request can bring hundreds: many choices, their
drafts, or a prompt. Its share is the rows that take about `_SHARE_SECONDS`, as learned from the
results. A row far into a context counts for more. Who runs when changes no token.

Invariant: a request's first sequence never waits for its share.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable
from itertools import count
from math import ceil

from paceline.proto.control_pb2 import Chunks, Limits
from paceline.router.core.scheduling.sequence import Sequence

_STRETCH = 2.5  # leaves room under five times the usual gap for a noisy machine
_UNNOTICED_SECONDS = 0.02
_MOST_GROWTH = 2
_STEPS_UNTIL_STALE = 64


class Pacer:
    def __init__(self) -> None:
        self._least_rows = 1
        self._usual: deque[float] = deque(maxlen=8)  # seconds of recent steps without prefill
        self._decoders, self._age = 0, 0  # in the last of those, and the steps since
        self._rows, self._seconds = 0, 1.0  # of the last chunk that said something

    def prefill_rows(self, decoders: int, least_rows: int) -> int:
        """0 asks for a step without prefill, to measure the usual gap afresh."""
        self._least_rows = least_rows
        if self._age >= _STEPS_UNTIL_STALE or not self._is_like(decoders):
            return 0
        return self._chunk

    def observe(self, decoders: int, prefill_rows: int, drafts: int, seconds: float) -> None:
        if not prefill_rows:
            if not self._is_like(decoders):
                self._usual.clear()
            self._usual.append(seconds)
            self._decoders, self._age = decoders, 0
            return
        self._age += 1
        # Drafts pay for their own time with tokens, and must not starve the prompts.
        seconds *= 1 - drafts / (decoders + prefill_rows + drafts)
        # The quick, short end of a prompt says nothing about a full chunk.
        if self._usual and (seconds > self._aim or prefill_rows >= min(self._rows, self._chunk)):
            self._rows, self._seconds = prefill_rows, max(seconds, 1e-6)

    @property
    def _chunk(self) -> int:
        # Waking more experts makes a chunk's first rows the dearest, so shrinking takes more.
        # Growth is slower, as one quick step may be luck.
        spare = self._aim / self._seconds
        return max(ceil(self._rows * min(spare**0.5, spare**2, _MOST_GROWTH)), self._least_rows)

    @property
    def _aim(self) -> float:
        return max(_STRETCH * min(self._usual), _UNNOTICED_SECONDS)

    def _is_like(self, decoders: int) -> bool:
        return bool(self._usual) and self._decoders / 2 < decoders < self._decoders * 2


_TOKENS_TO_FLOW = 4
_FEWEST_ROWS = 16  # however long the context, as attention reads it once for all of them


class ChunkSizes:
    """Small beside streams, so that they flow; and never so large that a newcomer waits long."""

    def __init__(self, limits: Limits, paced: bool) -> None:
        self._sizes, self._step_rows, self._paced = (
            limits.chunks,
            limits.max_num_batched_tokens,
            paced,
        )
        self.pacer = Pacer()

    def for_all(self, prompts: list[Sequence], decoding: list[Sequence]) -> int:
        """The rows that `prompts`, in their order, share beside a row for each of `decoding`."""
        room = self._step_rows - len(decoding)
        if not (self._paced and prompts and decoding and self._should_pace(prompts, decoding)):
            return room
        least = self._at_context(self._sizes.least_rows, prompts[0])
        return min(room, self.pacer.prefill_rows(len(decoding), least))

    def for_long(self, sequence: Sequence) -> int:
        if not (self._paced and self._sizes.most_rows) or sequence.is_catching_up:
            return self._step_rows
        return min(self._at_context(self._sizes.most_rows, sequence), self._step_rows)

    def _should_pace(self, prompts: list[Sequence], decoding: list[Sequence]) -> bool:
        """Not while streams that a restart paused catch up, nor for a burst of short prompts."""
        ahead = [each for each in prompts if each.allocation] + prompts[:1]
        if any(sequence.is_catching_up for sequence in ahead):
            return False
        if any(len(sequence.tokens) > self._step_rows for sequence in ahead):
            return True
        return any(sequence.generated >= _TOKENS_TO_FLOW for sequence in decoding)

    def _at_context(self, rows: int, sequence: Sequence) -> int:
        """As many as take the same time, now that each also reads the prompt so far."""
        context = sequence.allocation.fewest if sequence.allocation else 0
        if doubling := self._sizes.doubling_context:
            return max(rows * doubling // (doubling + context), min(rows, _FEWEST_ROWS))
        return rows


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
