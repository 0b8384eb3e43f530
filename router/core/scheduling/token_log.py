"""Takes a step's ordinary tokens as arrays, so that Python need not meet their sequences.

A verify is *plain* if it cannot end its sequence, and nothing else needs to hear of it. Its tokens
go straight to their frontend, and wait here until the scheduler next has a reason to meet the
sequence. That is at least once for each block that the sequence fills.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from paceline.proto.encoding import MAX_WIDTH
from paceline.proto.inference_pb2 import Logprobs
from paceline.proto.wire_pb2 import Outcome, Result
from paceline.router.core.cache.allocation import SlotRows
from paceline.router.core.scheduling.sequence import Sequence

Mask = NDArray[np.bool_]


def how_many(values: NDArray[Any]) -> int:
    """Counts those that are not zero. For a few slots it is much quicker than `any` or `all`."""
    return int(np.count_nonzero(values))


class Verifies(NamedTuple):
    """Some of the verifies that a result has in its arrays."""

    slots: NDArray[np.int32]
    widths: NDArray[np.int32]
    counts: NDArray[np.int32]  # Each has committed so many rows, and has as many tokens.
    scored: Mask  # These have logprobs.
    tokens: NDArray[np.int32]
    logprobs: NDArray[np.object_]  # They are encoded, and there is one for each scored token.

    @classmethod
    def of(cls, result: Result, scored_slots: Mask) -> Self:
        homes = result.homes

        def joined(name: str) -> NDArray[np.int32]:
            return np.frombuffer(b"".join([getattr(home, name) for home in homes]), "<i4")

        slots, widths, counts, tokens = map(joined, ("slots", "widths", "committed_rows", "tokens"))
        logprobs = np.fromiter(chain.from_iterable(home.logprobs for home in homes), object)
        return cls(slots, widths, counts, scored_slots[slots], tokens, logprobs)

    def select(self, chosen: Mask) -> Self:
        if how_many(chosen) == len(chosen):
            return self
        of_tokens = chosen.repeat(self.counts)
        return self._replace(
            slots=self.slots[chosen],
            widths=self.widths[chosen],
            counts=self.counts[chosen],
            scored=self.scored[chosen],
            tokens=self.tokens[of_tokens],
            logprobs=self.logprobs[of_tokens[self.scored.repeat(self.counts)]],
        )

    def outcomes(self) -> Iterator[Outcome]:
        """Spells each one out, for a sequence that must see its tokens."""
        tokens, logprobs = iter(self.tokens.tolist()), map(Logprobs.FromString, self.logprobs)
        columns = (each.tolist() for each in (self.slots, self.widths, self.counts, self.scored))
        for slot, width, count, scored in zip(*columns, strict=True):
            yield Outcome(
                slot=slot,
                committed_rows=count,
                drafted=width - 1,
                tokens=islice(tokens, count),
                logprobs=islice(logprobs, count if scored else 0),
            )


class TokenBatch(NamedTuple):
    """One frontend's plain tokens of a step. The first three arrays have one entry a verify."""

    streams: NDArray[np.int64]
    counts: NDArray[np.int32]
    drafted: NDArray[np.int32]
    tokens: NDArray[np.int32]
    logprobs: list[bytes]


class Passed(NamedTuple):
    """What became of a step's plain verifies."""

    batches: dict[int, TokenBatch]  # There is one for each frontend that has any.
    gaps: NDArray[np.float64]  # Each sequence had waited so long since its last token.


class TokenLog:
    """Holds each running sequence's latest plain tokens."""

    def __init__(self, slots: SlotRows, block_rows: int) -> None:
        size = len(slots.rows)
        self.scored = np.zeros(size, np.bool_)  # These slots' requests want logprobs.
        self._slots = slots
        self._watched = np.zeros(size, np.bool_)  # No verify of these slots is plain.
        self._frontends, self._streams = np.zeros((2, size), np.int64)
        self._last_token = np.zeros(size)
        # A row limit is at most two verifies past the settled rows, and rounded up to a block.
        self._held = np.zeros((size, 2 * MAX_WIDTH + block_rows), np.int32)
        self._lengths = np.zeros(size, np.int64)
        # This counts the running sequences that stop at each id. The last entry, for all higher
        # ids, stays 0.
        self._stoppers = np.zeros(1, np.int32)

    def open(self, slot: int, sequence: Sequence) -> None:
        self.scored[slot] = sequence.request.options.HasField("logprobs")
        self._watched[slot] = True
        self._frontends[slot], self._streams[slot] = sequence.frontend, sequence.stream
        stop_ids = sequence.request.stop_ids
        if (lacking := max(stop_ids, default=-1) + 2 - len(self._stoppers)) > 0:
            self._stoppers = np.pad(self._stoppers, (0, lacking))
        for token in stop_ids:
            self._stoppers[token] += 1

    def close(self, sequence: Sequence) -> None:
        """The sequence must have caught up."""
        for token in sequence.request.stop_ids:
            self._stoppers[token] -= 1

    def note_seen(self, slot: int, now: float, *, watch: bool) -> None:
        """Hears that the sequence itself has taken tokens, and whether it must see the next too."""
        self._last_token[slot], self._watched[slot] = now, watch

    def catch_up(self, slot: int, sequence: Sequence) -> None:
        """Moves the slot's tokens to its sequence."""
        if length := self._lengths.item(slot):
            sequence.tokens += self._held[slot, :length].tolist()
            sequence.output.note_unseen(length)
            sequence.times.last_token = self._last_token.item(slot)
            self._lengths[slot] = 0

    def are_plain(self, verifies: Verifies) -> Mask:
        slots, counts = verifies.slots, verifies.counts
        goes_on = self._slots.rows[slots] + counts < self._slots.most_rows[slots]
        plain: Mask = goes_on & ~self._watched[slots]
        (stops,) = self._stoppers.take(verifies.tokens, mode="clip").nonzero()
        if len(stops):
            plain[counts.cumsum().searchsorted(stops, side="right")] = False
        return plain

    def append(self, plain: Verifies, now: float) -> Passed:
        """Commits plain verifies."""
        slots, counts = plain.slots, plain.counts
        self._slots.rows[slots] += counts
        self._lengths[slots] = ends = self._lengths[slots] + counts
        places = (ends - counts.cumsum()).repeat(counts) + np.arange(len(plain.tokens))
        self._held[slots.repeat(counts), places] = plain.tokens
        gaps, frontends = now - self._last_token[slots], self._frontends[slots]
        self._last_token[slots] = now
        batches = {}
        for frontend in (distinct := set(frontends.tolist())):
            own = plain.select(frontends == frontend) if len(distinct) > 1 else plain
            batches[frontend] = TokenBatch(
                streams=self._streams[own.slots],
                counts=own.counts,
                drafted=own.widths - 1,
                tokens=own.tokens,
                logprobs=own.logprobs.tolist(),
            )
        return Passed(batches, gaps)
