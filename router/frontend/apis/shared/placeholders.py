"""Makes the text that a model reads in place of a picture, a file or any other content.

A client cannot take back what its history holds, so a refusal would end the conversation.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from paceline.router.errors import InvalidRequest
from paceline.router.frontend.apis.shared.bodies import Message
from paceline.router.frontend.apis.shared.turn_bodies import Other, ignored

_NOUNS = {
    **dict.fromkeys(["image", "input_image", "image_url", "computer_screenshot"], "image"),
    **dict.fromkeys(["input_file", "file", "container_upload"], "file"),
    **dict.fromkeys(["input_audio", "audio_url", "audio"], "audio"),
    **dict.fromkeys(["input_video", "video_url", "input_video_reference", "video"], "video"),
    "encrypted_content": "encrypted text",
}
_BOOKKEEPING = {"id", "call_id", "tool_use_id", "cache_control", "caller", "agent", "fingerprint"}
_BINARY = re.compile(r"data:[\w/+.;=-]{0,99};base64,|[A-Za-z0-9+/]{1024}")


def placeholder(kind: str) -> str:
    """`kind` is a noun, such as "image"."""
    return f"[{kind} omitted: this model reads only text, and cannot see it]"


def placeholder_for(part_type: str) -> str:
    return placeholder(_NOUNS.get(part_type) or f"content of type {part_type!r:.40}")


def check_question(
    unread: Iterable[str], messages: Sequence[Message], has_tools: bool, field: str
) -> None:
    """Refuses a plain question about a picture, whose answer could only be a guess.

    `unread` has the types of what the model cannot read in the last message, if that is a user's.
    An agent is spared: it sends its tools' pictures as a user's, and sends again what was refused.
    """
    if has_tools or any(each.tool_calls or each.role == "tool" for each in messages):
        return
    for kind in unread:
        message = f"content of type {kind!r:.40} is not supported; this model reads only text"
        raise InvalidRequest(message, field)


def is_unread(part: Other) -> bool:
    return part.type in _NOUNS or not isinstance(part.fields.get("text"), str)


def text_of_other(part: Other) -> str:
    if not is_unread(part):
        return str(part.fields["text"])
    if part.type not in _NOUNS:
        ignored.note("content of type", part.type)
    return placeholder_for(part.type)


def as_record(value: Any) -> str:
    """Shows the call or result of a tool that has a shape of its own, as text or else as JSON."""
    shown = _legible(value)
    return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)


def _legible(value: Any) -> Any:
    """Leaves out ids, ciphertext and encoded files, which would only fill the context."""
    if isinstance(value, list):
        return list(map(_legible, value))
    if not isinstance(value, dict):
        return placeholder("file") if isinstance(value, str) and _BINARY.match(value) else value
    if (kind := str(value.get("type"))) in _NOUNS or kind == "base64":
        return placeholder(_NOUNS.get(kind, "file"))
    return {
        name: _legible(each)
        for name, each in value.items()
        if not (each is None or name in _BOOKKEEPING or name.startswith("encrypted_"))
    }
