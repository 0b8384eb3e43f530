"""Length-prefixed messages on a pipe, between the router and the codec."""

from google.protobuf.message import Message

HEADER_BYTES = 4


def framed(message: Message) -> bytes:
    data = message.SerializeToString()
    return len(data).to_bytes(HEADER_BYTES) + data
