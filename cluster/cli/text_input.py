"""Reads text from arguments, standard input and files: just what was meant, or a refusal."""

import codecs
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from paceline.common.files import NotText, decode_text, encoding_of

# surrogateescape would do, but for UTF-16.
_MARK_BAD_BYTES = "paceline.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", getattr(error, "end", 0)))


class BadInput(Exception):
    """An input cannot be used. The message is one line that names the input and the cause."""


def read_argument(text: str, name: str) -> str:
    """A dash stands for standard input."""
    if text != "-":
        return valid_text(text, name)
    if sys.stdin is None:
        raise BadInput("standard input is closed")
    return _decode(sys.stdin.buffer.read(), "standard input")


def valid_text(argument: str, name: str) -> str:
    """Python keeps an argument's undecodable bytes as surrogates. Its line ends are as typed."""
    try:
        argument.encode()
    except UnicodeEncodeError:
        return _decode(os.fsencode(argument), name)
    return argument.removeprefix("\ufeff")


def read_text(path: Path) -> str:
    try:
        return _decode(path.read_bytes(), str(path))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


class FileLine(NamedTuple):
    number: int  # as an editor counts them
    text: str


def filled_lines(file: io.BufferedReader, name: str) -> Iterator[str]:
    return (line.text for line in numbered_lines(file, name))


def numbered_lines(file: io.BufferedReader, name: str) -> Iterator[FileLine]:
    """Yields the lines that are not blank, stripped, as they arrive.

    A line with undecodable bytes gets a surrogate, so encoding it again fails.
    """
    try:
        encoding = encoding_of(file.peek(4)[:4])
    except NotText as error:
        raise BadInput(f"{name} {error}") from None
    with io.TextIOWrapper(file, encoding, _MARK_BAD_BYTES) as lines:
        for number, line in enumerate(lines, 1):
            # Joined files have a byte-order mark at each seam.
            if text := line.removeprefix("\ufeff").strip():
                yield FileLine(number, text)


def read_authorities(path: Path | None) -> bytes | bool:
    """Reads --tls-ca into the client's `tls` argument."""
    if path is None:
        return False
    if "-----BEGIN CERTIFICATE-----" not in (text := read_text(path)):
        raise BadInput(f"--tls-ca {path} holds no PEM certificate")
    return text.encode()


def _decode(data: bytes, name: str) -> str:
    try:
        return decode_text(data)
    except NotText as error:
        raise BadInput(f"{name} {error}") from None
