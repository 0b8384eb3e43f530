"""The drafters that copy whatever followed the longest match of the history's end.

A proposal's confidence is the length of its match.
"""

import hashlib
from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from paceline.proto.encoding import unpack_ints
from paceline.proto.wire_pb2 import Admission, SharedReply
from paceline.worker.speculation.drafters.drafter import DraftOrder, Proposal

_TOKENS_A_STEP = 2048  # about 2 ms; a long prompt is indexed over several steps, with no drafts
_USUAL_TOKENS = 64  # each sequence may always add so many

_STORED_TOKENS = 1 << 20  # 28 MiB, with the table
_ENTRIES_PER_TOKEN = 4
_LENGTHS = 3, 6, 12, 32
_SHORTEST, _LONGEST = _LENGTHS[0], _LENGTHS[-1]
_PIECE = 1024  # tokens that a step indexes, in about a millisecond
_NOBODY = 0
_NOTHING = Proposal()


class NgramDrafter:
    """Copies from the sequence's own history."""

    def __init__(self, shortest_match: int = 1) -> None:
        self._shortest_match = shortest_match
        self._indexes: defaultdict[int, SuffixAutomaton] = defaultdict(SuffixAutomaton)

    def admit(self, admission: Admission, tokens: Sequence[int]) -> None:
        pass

    def propose(self, orders: Sequence[DraftOrder]) -> list[Proposal]:
        spare = _TOKENS_A_STEP
        for order in orders:
            index = self._indexes[order.slot]
            unread = order.tokens[index.size : index.size + _USUAL_TOKENS + spare]
            spare -= max(len(unread) - _USUAL_TOKENS, 0)
            for token in unread:
                index.append(token)
        return [self._propose(order) for order in orders]

    def forget(self) -> None:
        """It keeps nothing of a released slot."""

    def take_replies(self) -> list[SharedReply]:
        return []

    def add_reply(self, reply: SharedReply) -> None:
        pass

    def release(self, slot: int) -> None:
        self._indexes.pop(slot, None)

    def _propose(self, order: DraftOrder) -> Proposal:
        index, tokens = self._indexes[order.slot], order.tokens
        length, start = index.longest_match()
        if index.size < len(tokens) or length < self._shortest_match:
            return _NOTHING
        # A copy that reaches the end of the history goes on from its own output.
        period = len(tokens) - start
        return Proposal([tokens[start + i % period] for i in range(order.limit)], length)


class SuffixAutomaton:
    """Knows the longest suffix that occurred before, at an amortised constant cost a token.

    A state stands for the substrings that end at the same set of positions. Its link leads to
    the state of their longest suffix that also ends somewhere else.
    """

    def __init__(self) -> None:
        self.size = 0
        self._edges: list[dict[int, int]] = [{}]
        self._link = [-1]
        self._length = [0]
        self._end = [0]  # where one occurrence ends
        self._whole = 0

    def append(self, token: int) -> None:
        edges, link, length = self._edges, self._link, self._length
        self.size += 1
        state, self._whole = self._whole, self._add({}, 0, self.size, self.size)
        while state >= 0 and token not in edges[state]:
            edges[state][token] = self._whole
            state = link[state]
        if state < 0:
            return
        target = edges[state][token]
        if length[target] > length[state] + 1:
            # Only the target's shorter substrings end here too, so they get a state of their own.
            split = self._add(
                edges[target].copy(), link[target], length[state] + 1, self._end[target]
            )
            while state >= 0 and edges[state].get(token) == target:
                edges[state][token] = split
                state = link[state]
            link[target] = split
            target = split
        link[self._whole] = target

    def longest_match(self) -> tuple[int, int]:
        """Returns the match's length, and the index of the token that followed it."""
        state = max(self._link[self._whole], 0)
        return self._length[state], self._end[state]

    def _add(self, edges: dict[int, int], link: int, length: int, end: int) -> int:
        self._edges.append(edges)
        self._link.append(link)
        self._length.append(length)
        self._end.append(end)
        return len(self._link) - 1


@dataclass(slots=True)
class _Reader:
    """A running sequence that drafts from earlier replies."""

    owner: int  # a digest of its cache_salt
    tokens: Sequence[int]
    prompt_length: int
    # Its latest match: the history's length then, the place in the ring after it, and its length.
    seen: int = 0
    place: int = 0
    length: int = 0


@dataclass(slots=True)
class _Unindexed:
    """A stored reply, and the entries in the table of as many of its tokens as have been hashed."""

    owner: int
    places: range
    hashed: int = 0
    entries: list[NDArray[np.int32]] = field(default_factory=list)


class SuffixDrafter:
    """Copies from earlier replies with the same cache_salt, which it stores as they are released.

    The latest replies lie end to end in a ring, each after the end of its prompt. A table leads
    from the hashes of a few lengths of n-gram to where they last ended. It is only a hint: a match
    is checked against the ring and its owner, so nothing need be removed when the ring comes round.

    Every home stores every reply, but only the reply's own home hashes it.
    """

    def __init__(self, capacity: int = _STORED_TOKENS, *, shares: bool = False) -> None:
        """With `shares`, there are other homes, and `take_replies` must be called in every step."""
        self._shares, self._to_share = shares, list[SharedReply]()
        self._tokens, self._owners = array("i", [0]) * capacity, array("q", [_NOBODY]) * capacity
        self._places = array("i", [0]) * (_ENTRIES_PER_TOKEN * capacity)
        self._end, self._is_empty = 1, True
        self._unindexed: deque[_Unindexed] = deque(maxlen=capacity // _LONGEST)
        self._readers: dict[int, _Reader] = {}

    def admit(self, admission: Admission, tokens: Sequence[int]) -> None:
        parameters = admission.parameters
        if parameters.options.max_drafts and parameters.shares_replies:
            digest = hashlib.blake2b(parameters.options.cache_salt.encode(), digest_size=8).digest()
            owner = int.from_bytes(digest, signed=True) | 1
            self._readers[admission.slot] = _Reader(owner, tokens, parameters.prompt_length)

    def release(self, slot: int) -> None:
        reader = self._readers.pop(slot, None)
        if reader and len(reader.tokens) > reader.prompt_length + 1:
            first = max(reader.prompt_length - _LONGEST, 0)
            tokens = array("i", reader.tokens[first : first + len(self._tokens) // 4])
            self._unindexed.append(_Unindexed(reader.owner, self._store(reader.owner, tokens)))

    def forget(self) -> None:
        self._owners = array("q", [_NOBODY]) * len(self._owners)
        self._end, self._is_empty = 1, True
        self._unindexed.clear()
        self._to_share.clear()

    def take_replies(self) -> list[SharedReply]:
        replies, self._to_share = self._to_share, []
        return replies

    def add_reply(self, reply: SharedReply) -> None:
        places = self._store(reply.owner, array("i", unpack_ints(reply.tokens).tobytes()))
        self._index(places, unpack_ints(reply.entries).reshape(len(places), -1))

    def propose(self, orders: Sequence[DraftOrder]) -> list[Proposal]:
        indexed = 0
        while self._unindexed and indexed < _PIECE:
            indexed += self._index_a_piece()
        if self._is_empty:
            return [_NOTHING] * len(orders)
        return [
            self._propose(reader, order.limit)
            if (reader := self._readers.get(order.slot))
            else _NOTHING
            for order in orders
        ]

    def _store(self, owner: int, tokens: "array[int]") -> range:
        """Stores a reply between unowned places, so that no match or draft runs into another."""
        start = self._end if self._end + len(tokens) < len(self._tokens) else 1
        end = start + len(tokens)
        self._tokens[start:end] = tokens
        self._owners[start : end + 1] = array("q", [owner]) * len(tokens) + array("q", [_NOBODY])
        self._end, self._is_empty = end + 1, False
        return range(start, end)

    def _index_a_piece(self) -> int:
        """Goes on with the oldest reply that is not yet indexed, and returns by how many tokens."""
        reply = self._unindexed[0]
        piece = reply.places[reply.hashed : reply.hashed + _PIECE]
        self._index(piece, entries := self._entries(reply.owner, piece))
        reply.entries.append(entries)
        reply.hashed += len(piece)
        if reply.hashed == len(reply.places):
            self._share(self._unindexed.popleft())
        return len(piece)

    def _share(self, reply: _Unindexed) -> None:
        where = slice(reply.places.start, reply.places.stop)
        # The ring may have come round, and another salt's tokens must not pass for this one's.
        if self._shares and (np.frombuffer(self._owners, np.int64)[where] == reply.owner).all():
            tokens, entries = self._tokens[where], np.concatenate(reply.entries)
            self._to_share.append(
                SharedReply(owner=reply.owner, tokens=tokens.tobytes(), entries=entries.tobytes())
            )

    def _entries(self, owner: int, places: range) -> NDArray[np.int32]:
        """Returns, for each place and length, where the n-gram before it belongs in the table."""
        entries = np.zeros((len(places), len(_LENGTHS)), np.int32)
        for column, length in enumerate(_LENGTHS):
            if (first := max(places.start, length)) < places.stop:
                text = self._tokens[first - length : places.stop - 1].tolist()
                grams = zip(repeat(owner), *(text[offset:] for offset in range(length)))
                hashes = np.fromiter(map(hash, grams), np.int64)
                entries[first - places.start :, column] = hashes % len(self._places)
        return entries

    def _index(self, places: range, entries: NDArray[np.int32]) -> None:
        table = np.frombuffer(self._places, np.int32)
        table[entries] = np.arange(places.start, places.stop)[:, None]

    def _propose(self, reader: _Reader, limit: int) -> Proposal:
        tokens, place, length = reader.tokens, 0, 0
        if reader.length:  # a match that goes on is kept, as the table knows only the latest place
            place = reader.place + len(tokens) - reader.seen
            length = self._match(reader, place)
        for size in _LENGTHS:
            if size > length:
                other = self._places[hash((reader.owner, *tokens[-size:])) % len(self._places)]
                if (found := self._match(reader, other)) >= size:
                    place, length = other, found
        if length < _SHORTEST:
            length = 0
        reader.seen, reader.place, reader.length = len(tokens), place, length
        if not length:
            return _NOTHING
        owners = self._owners[place : place + limit]
        count = next((i for i, owner in enumerate(owners) if owner != reader.owner), len(owners))
        return Proposal(self._tokens[place : place + count].tolist(), length, recalled=True)

    def _match(self, reader: _Reader, place: int) -> int:
        """Counts the history's last tokens that also come before `place`, in its salt's replies."""
        tokens, owner, owners, length = reader.tokens, reader.owner, self._owners, 0
        if place < len(owners) and owners[place] == owner:
            for length in range(min(_LONGEST, len(tokens))):
                at = place - 1 - length
                if self._tokens[at] != tokens[-1 - length] or owners[at] != owner:
                    return length
            length += 1
        return length
