"""From a chat's messages, tools and template arguments to its prompt's tokens."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.proto.control_pb2 import Model
from paceline.proto.inference_pb2 import Chat, ChatMessage, ToolCall
from paceline.router.core.errors import InvalidRequest, check_count
from paceline.router.core.json_input import parse_json, parse_object
from paceline.router.formats.registry import choose_format
from paceline.router.formats.template import ChatTemplate
from paceline.router.formats.tokenizer import Tokenizer, read_added_tokens
from paceline.router.formats.tool_set import ToolSet, read_tools

MAX_MESSAGES = 4096
ROLES = ("system", "developer", "user", "assistant", "tool")
_RESERVED = ("messages", "tools", "chat_template", "raise_exception", "strftime_now")


class ChatPrompts:
    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        folder, self._tokenizer = Path(model.folder), tokenizer
        self.template = ChatTemplate(folder)
        added = read_added_tokens(folder, model.vocab_size)
        self.format = choose_format(added, self.template.source)

    def render(self, chat: Chat) -> tuple[str, ToolSet | None]:
        """The text is for `Tokenizer.encode_rendered`."""
        if not chat.messages:
            raise InvalidRequest("the prompt is empty: chat has no messages", "messages")
        check_count("messages", chat.messages, MAX_MESSAGES)
        tools = read_tools(chat, self.format.takes_tools)
        arguments = parse_object("chat_template_kwargs", chat.template_kwargs or "{}")
        for name in arguments:
            if name in _RESERVED or name.endswith("_token"):
                raise InvalidRequest(f"chat_template_kwargs cannot set {name:.40}")
        arguments = self._escape({**arguments, "tools": tools.described if tools else None})
        return self.template.render(list(map(self._message, chat.messages)), arguments), tools

    def _message(self, raw: ChatMessage) -> dict[str, Any]:
        if raw.role not in ROLES:
            raise InvalidRequest(f"role {raw.role!r:.40} is not one of {', '.join(ROLES)}", "role")
        optional = {
            "name": raw.name,
            "tool_call_id": raw.tool_call_id,
            "reasoning": raw.reasoning,
            "reasoning_content": raw.reasoning,
            "tool_calls": list(map(_call, raw.tool_calls)),
        }
        message = {
            "role": "system" if raw.role == "developer" else raw.role,
            "content": raw.content,
        }
        escaped: dict[str, Any] = self._escape(message | {k: v for k, v in optional.items() if v})
        return self.format.show_calls(escaped) if raw.tool_calls else escaped

    def _escape(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape(key): self._escape(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._escape, value))
        return self._tokenizer.escape(value) if isinstance(value, str) else value


def _call(call: ToolCall) -> dict[str, Any]:
    arguments: Any = call.arguments
    with suppress(InvalidRequest):  # a call that was cut short goes back as the text it is
        arguments = parse_json("", call.arguments or "{}") or {}
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }
