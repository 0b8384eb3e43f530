from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

_ITEMS_AT_A_TIME = 128


def to_long_json(value: Any) -> bytes:
    """`to_json` holds the interpreter until it is done, so a long reply takes many calls.

    An iterator is a list of long items, such as choices, of which only one is built at a time.
    """
    if isinstance(value, dict):
        members = (b"%b:%b" % (to_json(key), to_long_json(each)) for key, each in value.items())
        return b"{%b}" % b",".join(members)
    if isinstance(value, Iterator):
        return b"[%b]" % b",".join(map(to_long_json, value))
    if not isinstance(value, list):
        return to_json(value)
    starts = range(0, len(value), _ITEMS_AT_A_TIME)
    return b"[%b]" % b",".join(to_json(value[at : at + _ITEMS_AT_A_TIME])[1:-1] for at in starts)
