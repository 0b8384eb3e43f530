"""Bars the token that would complete a bad word."""

from collections import defaultdict
from collections.abc import Iterable

from paceline.proto.inference_pb2 import TokenIds
from paceline.proto.protocol.reply_parts import Tokens


class BadWords:
    """Its state is `begun`: those ends of the reply that are the start of a word."""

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
