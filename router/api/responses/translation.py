"""From a request to /v1/responses to the chat that means the same."""

import json
from collections.abc import Iterator, Sequence

from paceline.router.api.openai.bodies import ChatBody, Message, ResponseFormat
from paceline.router.api.responses.bodies import Content, Item, ResponsesBody, TextFormat
from paceline.router.api.responses.tools import Toolbox, chat_choice, custom_arguments, full_name
from paceline.router.api.turns.body import assistant_message
from paceline.router.core.errors import InvalidRequest
from paceline.router.formats.events import Call, Event, Reasoning, Text

_TEXT_TYPES = "input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"
_STATELESS = "nothing is stored here, so send the whole conversation as input"
_REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "background": "nothing is stored here, so stream the reply or wait for it",
    "top_logprobs": "/v1/chat/completions has logprobs",
}
_LOGPROBS = "message.output_text.logprobs"


def as_chat(body: ResponsesBody, toolbox: Toolbox) -> ChatBody:
    for name, reason in _REFUSED.items():
        if getattr(body, name):
            raise InvalidRequest(f"{name} is not supported; {reason}", name)
    if _LOGPROBS in body.include:
        message = f"include cannot have {_LOGPROBS}; {_REFUSED['top_logprobs']}"
        raise InvalidRequest(message, "include")
    if not (body.input or body.instructions):
        raise InvalidRequest("the prompt is empty; give input", "input")
    if body.max_output_tokens is not None and body.max_output_tokens < 1:
        raise InvalidRequest("max_output_tokens must be at least 1", "max_output_tokens")
    items = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    system = [Message(role="system", content=body.instructions)] if body.instructions else []
    return body.as_chat(
        messages=[*system, *_messages(items)],
        max_tokens=body.max_output_tokens,
        tools=toolbox.functions,
        tool_choice=chat_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=_response_format(body.text.format),
        reasoning_effort=body.reasoning.effort,
    )


def _messages(items: Sequence[Item]) -> Iterator[Message]:
    """The items of one of the assistant's turns make one message."""
    turn: list[Event] = []
    for item in items:
        if item.type == "web_search_call":  # of a hosted tool; the answer after it has the gist
            continue
        part = _assistants_part(item)
        if turn and (part is None or type(part) is type(turn[-1]) is Text):
            yield assistant_message(turn)
            turn = []
        if part is None:
            yield _others_message(item)
        elif part != Reasoning(""):  # encrypted by another server
            turn.append(part)
    if turn:
        yield assistant_message(turn)


def _assistants_part(item: Item) -> Event | None:
    name = full_name(item.namespace, item.name)
    match item.type:
        case "message" if item.role == "assistant":
            return Text(_text(item.content))
        case "reasoning":
            return Reasoning(_text(item.content) or _text(item.summary))
        case "function_call":
            given = item.arguments
            return Call(
                given if isinstance(given, str) else json.dumps(given), 0, name, item.call_id
            )
        case "custom_tool_call":
            return Call(custom_arguments(item.input), 0, name, item.call_id)
    return None


def _others_message(item: Item) -> Message:
    if item.type == "message":
        return Message(role=item.role, content=_text(item.content))
    if item.type in ("function_call_output", "custom_tool_call_output"):
        return Message(role="tool", content=_text(item.output), tool_call_id=item.call_id)
    reason = f"; {_STATELESS}" if item.type == "item_reference" else ""
    raise InvalidRequest(f"input of type {item.type!r:.40} is not supported{reason}", "input")


def _text(content: str | Sequence[Content]) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.type not in _TEXT_TYPES:
            message = f"content of type {part.type!r:.40} is not supported; only text is"
            raise InvalidRequest(message, "input")
    return "\n".join(part.text or part.refusal for part in content)


def _response_format(shape: TextFormat) -> ResponseFormat:
    if shape.type != "json_schema":
        return ResponseFormat(type=shape.type)
    if shape.definition is None:
        raise InvalidRequest("text.format.schema is missing", "text.format.schema")
    schema = {"schema": shape.definition, "strict": shape.strict}
    return ResponseFormat.model_validate({"type": shape.type, "json_schema": schema})
