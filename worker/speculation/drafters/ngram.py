"""Drafts by copying: what followed the longest earlier occurrence of the history's end."""

from collections import defaultdict
from collections.abc import Sequence

from paceline.proto.wire_pb2 import Admission
from paceline.worker.speculation.drafters.drafter import DraftOrder, Proposal

_TOKENS_A_STEP = 2048  # about 2 ms; a long prompt is indexed over several steps, with no drafts
_USUAL_TOKENS = 64  # each sequence may always add so many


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
        """The match's length, and the index of the token that followed it."""
        state = max(self._link[self._whole], 0)
        return self._length[state], self._end[state]

    def _add(self, edges: dict[int, int], link: int, length: int, end: int) -> int:
        self._edges.append(edges)
        self._link.append(link)
        self._length.append(length)
        self._end.append(end)
        return len(self._link) - 1


class NgramDrafter:
    """A proposal's confidence is the length of its match."""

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

    def release(self, slot: int) -> None:
        self._indexes.pop(slot, None)

    def _propose(self, order: DraftOrder) -> Proposal:
        index, tokens = self._indexes[order.slot], order.tokens
        length, start = index.longest_match()
        if index.size < len(tokens) or length < self._shortest_match:
            return Proposal()
        # A copy that reaches the end of the history goes on from its own output.
        period = len(tokens) - start
        return Proposal([tokens[start + i % period] for i in range(order.limit)], length)
