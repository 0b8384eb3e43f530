"""JSON from clients: bodies, schemas, tools and template arguments."""

import re
from typing import Any

import numpy as np
import pydantic_core

from paceline.router.core.errors import InvalidRequest, TooLarge

MAX_NESTING = 64
# Parsing holds the interpreter, for a time that follows these and not the bytes.
MAX_VALUES = 1 << 20
MAX_COMPOUNDS = 1 << 17  # keys, strings, arrays and objects, which cost far more than numbers
# An escaped backslash and a whole pair are matched so as to be passed over.
_SURROGATE = re.compile(
    rb"\\\\|\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|(\\ud[89a-f][\da-f]{2})", re.I
)


def parse_json(name: str, data: str | bytes) -> Any:
    """Refuses NaN, broken UTF-8 and excess, so that nothing later need fear them."""
    data = (data.encode() if isinstance(data, str) else data).removeprefix(b"\xef\xbb\xbf")
    _check_size(name, data)
    try:
        value = _parse(data)
    except ValueError as error:
        raise InvalidRequest(f"{name} is not valid JSON ({error})", name) from None
    if data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return value  # which spares a long list of ids the walk
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return value
        level = [v for each in containers for v in (each.values() if type(each) is dict else each)]
    raise InvalidRequest(f"{name} is nested more than {MAX_NESTING} deep", name)


def parse_object(name: str, data: str | bytes) -> dict[str, Any]:
    if not isinstance(value := parse_json(name, data), dict):
        raise InvalidRequest(f"{name} must be a JSON object", name)
    return value


def _parse(data: bytes) -> Any:
    """A client that cuts a text by UTF-16 units can leave half a pair, which becomes U+FFFD."""
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError:
        mended = _SURROGATE.sub(lambda found: rb"\ufffd" if found[1] else found[0], data)
        return pydantic_core.from_json(mended, allow_inf_nan=False)


def _check_size(name: str, data: bytes) -> None:
    """Counts the punctuation outside strings, which builds no value."""
    if len(data) <= MAX_COMPOUNDS:
        return
    letters = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = letters == ord('"')
    outside = ~np.logical_xor.accumulate(quotes)

    def count(marks: str) -> int:
        return sum(int(np.count_nonzero((letters == ord(mark)) & outside)) for mark in marks)

    if count('"[{') > MAX_COMPOUNDS:
        raise TooLarge(f"{name} has over {MAX_COMPOUNDS} keys, strings, arrays and objects", name)
    if count(",[{") > MAX_VALUES:
        raise TooLarge(f"{name} has over {MAX_VALUES} values", name)
