from dataclasses import dataclass

from paceline.proto.control_pb2 import RoutesShape
from paceline.router.core.request import Request
from paceline.router.formats.chat_format import ChatFormat
from paceline.router.formats.tool_set import ToolSet


@dataclass(frozen=True)
class TextRequest(Request):
    """A request, with what it takes to read its tokens as text."""

    stop_ids: frozenset[int] = frozenset()
    chat_format: ChatFormat | None = None  # None: a completion, which is all text
    tools: ToolSet | None = None
    routes: RoutesShape | None = None  # if it wants its routed experts
