"""Turns a chat's messages, tools and template arguments into its prompt."""

import secrets
from collections.abc import Sized
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from paceline.common.errors import StartupError
from paceline.proto.control_pb2 import Model
from paceline.proto.inference_pb2 import Chat, ChatMessage, ToolCall
from paceline.router.errors import ContextOverflow, InvalidRequest
from paceline.router.frontend.formats.call_syntax import json_or
from paceline.router.frontend.formats.chat_format import AddedTokens, ChatFormat, Message
from paceline.router.frontend.formats.efforts import Efforts
from paceline.router.frontend.formats.escaping import markers_among
from paceline.router.frontend.formats.marked import MarkedFormat
from paceline.router.frontend.formats.registry import choose_format
from paceline.router.frontend.formats.template import ChatTemplate, pinned_date
from paceline.router.frontend.formats.template_habits import TemplateHabits
from paceline.router.frontend.formats.tokenizer import Tokenizer, read_added_tokens
from paceline.router.frontend.formats.tool_set import ToolSet, read_tools
from paceline.router.frontend.parsing import parse_object

MAX_MESSAGES = 4096
ROLES = ("system", "developer", "user", "assistant", "tool")
_RESERVED = ("messages", "tools", "chat_template", "raise_exception", "strftime_now")
_SWITCH_WORDS = {"true": True, "false": False}


class Rendered(NamedTuple):
    """A chat after its template has run."""

    text: str  # for `ChatPrompts.encoder`; limits count it `unescaped`
    tools: ToolSet | None
    date: str  # that the template took for today; empty if it reads none


class ChatPrompts:
    """Renders one model's chats, and holds its template, its chat format and their encoder."""

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        folder = Path(model.folder)
        self.template = ChatTemplate(folder)
        added = read_added_tokens(folder, model.vocab_size)
        self.format = choose_format(added, self.template.source)
        self._habits = TemplateHabits(self.template, self.format)
        self._efforts = Efforts(self.template.source, self._habits.sample)
        self.encoder = tokenizer.prompt_encoder(
            self._marker_ids(model, added), self.template.source
        )
        self._think_markers = _think_markers(self.format, tokenizer)
        try:
            self._usual = _read_arguments(model.template_kwargs)
            self.format.template_arguments({**self._efforts.fit(self._usual, {}), "tools": None})
        except InvalidRequest as error:
            raise StartupError(f"--default-chat-template-kwargs: {error}") from None

    def render(self, chat: Chat) -> Rendered:
        if not chat.messages:
            raise InvalidRequest("the prompt is empty: chat has no messages", "messages")
        check_message_count(chat.messages)
        tools = read_tools(chat, self.format.takes_tools)
        arguments = self._efforts.fit(self._usual, _read_arguments(chat.template_kwargs))
        day = arguments["template_date"] = (pinned_date(arguments) or date.today()).isoformat()
        arguments["tools"] = tools.described if tools else None
        arguments = {name: self._escape(value) for name, value in arguments.items()}
        arguments = self.format.template_arguments(arguments)
        messages = list(map(self._message, chat.messages))
        render = self._render_unfinished if chat.continue_final_message else self._habits.render
        return Rendered(render(messages, arguments), tools, day if self.template.reads_date else "")

    def _marker_ids(self, model: Model, added: AddedTokens) -> set[int]:
        """Finds the added tokens that the template or the format uses, special or not."""
        used = "\n".join([self.template.source, self._habits.showcase(), *self.format.enders])
        ids = {*model.eos_ids, *(added[each] for each in markers_among(added, used))}
        for pair in filter(None, (self.format.thinking, self.format.tool_call)):
            ids.update([pair.open, pair.close] if pair.HasField("close") else [pair.open])
        return ids

    def _render_unfinished(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        """Renders up to the end of the last message's content, which a tag finds in the text."""
        if arguments.setdefault("add_generation_prompt", False):
            raise InvalidRequest(
                "continue_final_message and add_generation_prompt cannot both be true",
                "continue_final_message",
            )
        tag = secrets.token_hex()
        messages[-1]["content"] += f"{tag} "
        text, found, rest = self._habits.render(messages, arguments).rpartition(tag)
        if not found:
            raise InvalidRequest(
                "continue_final_message: the chat template does not show that message's content",
                "continue_final_message",
            )
        # A template that trimmed the tag's space would have trimmed the content's own.
        return text if rest.startswith(" ") else text.rstrip()

    def _message(self, raw: ChatMessage) -> Message:
        if raw.role not in ROLES:
            raise InvalidRequest(f"role {raw.role!r:.40} is not one of {', '.join(ROLES)}", "role")
        texts = {
            "name": raw.name,
            "tool_call_id": raw.tool_call_id,
            "reasoning": raw.reasoning,
            "reasoning_content": raw.reasoning,
        }
        message: Message = {
            "role": "system" if raw.role == "developer" else raw.role,
            "content": self._content(raw),
            **{key: self._escape(text) for key, text in texts.items() if text},
        }
        if raw.tool_calls:
            message["tool_calls"] = list(map(self._call, raw.tool_calls))
        return message

    def _content(self, raw: ChatMessage) -> str:
        """A reply may come back with its thinking block in it, which templates look for."""
        if self._think_markers and raw.role == "assistant" and not raw.reasoning:
            return self.encoder.escape_reply(raw.content, *self._think_markers)
        return self.encoder.escape(raw.content)

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = json_or(call.arguments, None)
        if not isinstance(arguments, dict):  # cut short or garbled; templates can show only objects
            arguments = {}
        function = {"name": self._escape(call.name), "arguments": self._escape(arguments)}
        return {"id": self._escape(call.id), "type": "function", "function": function}

    def _escape(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape(key): self._escape(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._escape, value))
        return self.encoder.escape(value) if isinstance(value, str) else value


def check_message_count(messages: Sized) -> None:
    """Too many messages count as an overflow, which an agent cures by compacting them."""
    if len(messages) > MAX_MESSAGES:
        raise ContextOverflow(
            "This model's maximum context length is passed. "
            f"messages has {len(messages)} entries; the limit is {MAX_MESSAGES}",
            "messages",
        )


def _think_markers(chat_format: ChatFormat, tokenizer: Tokenizer) -> tuple[str, ...]:
    """Returns the thinking markers as a reply's text may hold them. Special tokens never do."""
    if (block := chat_format.thinking) is None:
        _, closer = MarkedFormat.think_markers
        special = tokenizer.added_id(closer) in tokenizer.special_ids
        return () if special else MarkedFormat.think_markers
    if block.close in tokenizer.special_ids:
        return ()
    return tokenizer.spelling(block.open), tokenizer.spelling(block.close)


def _read_arguments(text: str) -> dict[str, Any]:
    arguments = parse_object("chat_template_kwargs", text or "{}")
    for name in arguments:
        if name in _RESERVED or name.endswith("_token"):
            raise InvalidRequest(f"chat_template_kwargs cannot set {name:.40}")
    pinned_date(arguments)
    return {name: _unquoted(name, value) for name, value in arguments.items()}


def _unquoted(name: str, value: Any) -> Any:
    """A switch that was written as "false" would be true to a template."""
    is_switch = "think" in name or name.startswith("enable_")
    return (
        _SWITCH_WORDS.get(value.lower(), value) if is_switch and isinstance(value, str) else value
    )
