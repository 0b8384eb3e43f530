from typing import Any

from google.protobuf.message import Message

from paceline.router.core.errors import InvalidRequest


def set_field(message: Message, name: str, value: Any) -> None:
    """Sets a field of any kind, and refuses by name a value that its wire type cannot hold."""
    try:
        message.MergeFrom(type(message)(**{name: value}))
    except (ValueError, TypeError, OverflowError):
        raise InvalidRequest(f"{name} is out of range: {value!r:.80}", name) from None
