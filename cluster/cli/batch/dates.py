"""One date for a batch's chats, however many days it takes.

It goes in each request, as --template-date would change the fingerprint.
"""

import json
import os
from datetime import date
from pathlib import Path
from typing import Any

from paceline.cluster.cli.batch.lines import CHAT, TURN_ROUTES, Line
from paceline.proto.control_pb2 import Model
from paceline.router.formats.template import ChatTemplate

_DATE, _ARGUMENTS = "template_date", "chat_template_kwargs"
_CHAT_ROUTES = CHAT, *TURN_ROUTES, "/v1/messages/count_tokens"
_MAYBE_CHAT_ROUTES = "/tokenize", "/v1/verify"


def servers_date(model: Model) -> str | None:
    """The one that the flags have pinned."""
    pinned: str | None = json.loads(model.template_kwargs or "{}").get(_DATE)
    return pinned


def takes_today(model: Model) -> bool:
    return not servers_date(model) and ChatTemplate(Path(model.folder)).reads_date


def day_written(file: int) -> str:
    return date.fromtimestamp(os.fstat(file).st_mtime).isoformat()


def needs_date(line: Line) -> bool:
    """Whether it is a chat with no date of its own."""
    body = line.body
    is_chat = line.url in _CHAT_ROUTES or (line.url in _MAYBE_CHAT_ROUTES and body.get("messages"))
    if not (is_chat and isinstance(arguments := body.get(_ARGUMENTS) or {}, dict)):
        return False
    return not body.get(_DATE) and arguments.get(_DATE) is None


def dated(line: Line, day: str) -> Line:
    if needs_date(line):
        line.body[_ARGUMENTS] = (line.body.get(_ARGUMENTS) or {}) | {_DATE: day}
        line.template_date = day
    return line


def batch_date_in(line: Line, result: dict[str, Any]) -> str:
    """Empty unless the line took the batch's date."""
    reply = (result.get("response") or {}).get("body") or {}
    return str(reply.get(_DATE, "")) if needs_date(line) else ""
