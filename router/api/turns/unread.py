"""What a model is shown of content that is not plain text. None of it may block a later turn."""

import json
import re
from typing import Any

from paceline.router.api.openai.placeholders import NOUNS, placeholder, placeholder_for
from paceline.router.api.turns.open_fields import Other, ignored

_BOOKKEEPING = {"id", "call_id", "tool_use_id", "cache_control", "caller", "agent", "fingerprint"}
_BINARY = re.compile(r"data:[\w/+.;=-]{0,99};base64,|[A-Za-z0-9+/]{1024}")


def is_unread(part: Other) -> bool:
    return part.type in NOUNS or not isinstance(part.fields.get("text"), str)


def text_of_other(part: Other) -> str:
    if not is_unread(part):
        return str(part.fields["text"])
    if part.type not in NOUNS:
        ignored.note("content of type", part.type)
    return placeholder_for(part.type)


def as_record(value: Any) -> str:
    """For the calls and results of tools that have shapes of their own: text, or else JSON."""
    shown = _legible(value)
    return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)


def _legible(value: Any) -> Any:
    """Without ids, ciphertext and encoded files, which would only fill the context."""
    if isinstance(value, list):
        return list(map(_legible, value))
    if not isinstance(value, dict):
        return placeholder("file") if isinstance(value, str) and _BINARY.match(value) else value
    if (kind := str(value.get("type"))) in NOUNS or kind == "base64":
        return placeholder(NOUNS.get(kind, "file"))
    return {
        name: _legible(each)
        for name, each in value.items()
        if not (each is None or name in _BOOKKEEPING or name.startswith("encrypted_"))
    }
