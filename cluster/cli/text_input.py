"""Text from arguments, standard input and files: exactly what was meant, or a refusal."""

import os
import sys
from pathlib import Path

from paceline.proto.system.text import NotText, decode_text


class BadInput(Exception):
    """The message is one line that names the input and the cause."""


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


def read_authorities(path: Path | None) -> bytes | bool:
    """--tls-ca, as the client takes it."""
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
