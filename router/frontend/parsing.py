"""Reads what clients send into checked values: JSON, and the fields of a request."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pydantic_core
from google.protobuf.message import Message
from numpy.typing import NDArray

from paceline.router.errors import InvalidRequest, TooLarge

MAX_NESTING = 64
# Parsing holds the interpreter, for a time that follows these and not the bytes.
MAX_VALUES = 1 << 20
MAX_COMPOUNDS = 1 << 17  # keys, strings, arrays and objects, which cost far more than numbers
MAX_DIGITS = 8 << 20
# Up to 1 MiB that ends neither inside an escape nor inside a surrogate pair.
_PIECE = re.compile(
    rb"(?:[^\\]{1,256}+|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u\w{4}|\\.?){1,4096}+", re.DOTALL
)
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
        mended = b"".join(_SURROGATE.sub(_mend, piece) for piece in _pieces(data))
        if mended == data:
            raise
        return pydantic_core.from_json(mended, allow_inf_nan=False)


def _mend(found: re.Match[bytes]) -> bytes:
    return rb"\ufffd" if found[1] else found[0]


def _pieces(data: bytes) -> Iterator[bytes]:
    """Cuts the data, so that other threads can run between the calls over its pieces."""
    return (found[0] for found in _PIECE.finditer(data))


def _count_punctuation(data: bytes) -> NDArray[np.int64]:
    """Counts each byte outside strings, and their closing quotes, without building any value."""
    counts, in_string = np.zeros(256, np.int64), np.False_
    for piece in _pieces(data):
        letters = np.frombuffer(piece.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
        inside = np.logical_xor.accumulate(letters == ord('"')) ^ in_string
        counts += np.bincount(letters[~inside], minlength=256)
        in_string = inside[-1] if letters.size else in_string
    return counts


def _check_size(name: str, data: bytes) -> None:
    if len(data) <= MAX_COMPOUNDS:
        return
    counts = _count_punctuation(data)
    for marks, most, what in (
        (b'"[{', MAX_COMPOUNDS, "keys, strings, arrays and objects"),
        (b",[{", MAX_VALUES, "values"),
        (b"0123456789", MAX_DIGITS, "digits in its numbers"),
    ):
        if counts[list(marks)].sum() > most:
            raise TooLarge(f"{name} has over {most} {what}", name)


def set_field(message: Message, name: str, value: Any) -> None:
    """Sets a field of any kind, and refuses by name a value that its wire type cannot hold."""
    try:
        message.MergeFrom(type(message)(**{name: value}))
    except (ValueError, TypeError, OverflowError):
        raise InvalidRequest(f"{name} is out of range: {value!r:.80}", name) from None
