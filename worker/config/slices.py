"""Says how the members of a home split a block between them. It imports no torch."""

from functools import cache
from typing import NamedTuple

_COLUMN_UNIT = 32  # Kernels work on whole runs of so many outputs.


def even_shares(total: int, parts: int) -> list[range]:
    """Splits `total` things into runs whose lengths differ by at most one."""
    return [range(total * part // parts, total * (part + 1) // parts) for part in range(parts)]


def column_shares(total: int, members: int) -> list[range]:
    """Splits a matrix's outputs, at the kernels' boundaries if that leaves them nearly even."""
    units = total // _COLUMN_UNIT
    if total % _COLUMN_UNIT or (units % members and units < 8 * members):
        return even_shares(total, members)
    return [scaled(each, _COLUMN_UNIT) for each in even_shares(units, members)]


@cache
def most_columns(total: int, members: int) -> int:
    return max(map(len, column_shares(total, members)))


class HeadShare(NamedTuple):
    """One member's heads, and the key heads that they read. Each key head serves as many."""

    heads: range
    key_heads: range


def head_shares(heads: int, key_heads: int, members: int) -> list[HeadShare]:
    """Splits by key heads. Past their number, members repeat one and share out its heads.

    Every member gets a head if there are at least `members`.
    """
    group = heads // key_heads
    if members <= key_heads:
        return [HeadShare(scaled(own, group), own) for own in even_shares(key_heads, members)]
    return [
        HeadShare(range(key * group + own.start, key * group + own.stop), range(key, key + 1))
        for key, readers in enumerate(even_shares(members, key_heads))
        for own in even_shares(group, len(readers))
    ]


class HeadCounts(NamedTuple):
    heads: int
    key_heads: int


@cache
def most_heads(heads: int, key_heads: int, members: int) -> HeadCounts:
    """Counts those of the member that has the most."""
    own = max(head_shares(heads, key_heads, members), key=lambda share: len(share.heads))
    return HeadCounts(len(own.heads), len(own.key_heads))


def scaled(run: range, size: int) -> range:
    """Turns a run of things into the run of their columns, when each has `size`."""
    return range(run.start * size, run.stop * size)
