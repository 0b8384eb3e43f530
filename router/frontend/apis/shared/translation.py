"""Translates a chat's body to paceline.v1's request."""

import json
from typing import Any

from pydantic import BaseModel

from paceline.proto.inference_pb2 import Chat, ChatMessage, GenerateRequest, ToolCall
from paceline.router.errors import InvalidRequest
from paceline.router.frontend.apis.shared.bodies import (
    ChatBody,
    ContentPart,
    Conversation,
    Message,
    Sampled,
    Strict,
    StructuredOutputs,
)
from paceline.router.frontend.apis.shared.placeholders import check_question, placeholder_for
from paceline.router.frontend.formats.escaping import unescaped
from paceline.router.frontend.input.validation import Validator
from paceline.router.frontend.parsing import parse_object, set_field

_TEXT_PARTS = "text", "input_text", "output_text", "refusal"
_COPIED = [
    field.name
    for field in GenerateRequest.DESCRIPTOR.fields
    if field.name in Sampled.model_fields
    and field not in GenerateRequest.DESCRIPTOR.oneofs_by_name["structured_output"].fields
]


def chat_request(body: ChatBody) -> GenerateRequest:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    request = sampled_request(
        body, max_tokens=limit, logprobs=body.top_logprobs if body.logprobs else None
    )
    request.chat.CopyFrom(chat_of(body))
    return request


def chat_of(body: Conversation) -> Chat:
    _check_question(body)
    arguments: dict[str, Any] = {}
    if body.add_generation_prompt is not None:
        arguments["add_generation_prompt"] = body.add_generation_prompt
    if body.template_date:
        arguments["template_date"] = body.template_date
    if body.documents:
        arguments["documents"] = body.documents
    if effort := body.reasoning_effort or body.reasoning.effort:
        arguments |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    if body.reasoning.enabled is not None:
        arguments["enable_thinking"] = body.reasoning.enabled
    if thinking := body.thinking:
        arguments["enable_thinking"] = thinking.type != "disabled"
        arguments |= thinking.model_dump(include={"clear_thinking"}, exclude_none=True)
    chat = Chat(
        messages=map(_message, body.messages),
        parallel_tool_calls=body.parallel_tool_calls,
        continue_final_message=body.continue_final_message,
        template_kwargs=_dumps(arguments | body.chat_template_kwargs),
    )
    for function in (tool.function for tool in body.tools):
        schema = "" if function.parameters is None else _dumps(function.parameters)
        chat.tools.add(
            name=function.name,
            description=function.description,
            parameters=schema,
            strict=function.strict,
        )
    if isinstance(body.tool_choice, str):
        chat.tool_choice = body.tool_choice
    else:
        chat.tool_choice, chat.tool_name = "required", body.tool_choice.function.name
    return chat


def chat_tokens(body: Conversation, validator: Validator) -> list[int]:
    """Returns the prompt's tokens, whether or not the context holds them."""
    text = validator.render(chat_of(body)).text
    validator.lengths.check_text(len(unescaped(text).encode()))
    return validator.chats.encoder.encode(text)


def check_content(question: Strict, field: str) -> None:
    """Checks a user's last message, on any API. Its text may be empty, but may not be left out."""
    parts = content if isinstance(content := dict(question)["content"], list) else None
    is_blank = parts is not None and all(_is_blank(part) for part in parts)
    if is_blank or "content" not in question.model_fields_set:
        raise InvalidRequest("the last message has no content", field)


def sampled_request(body: Sampled, **overrides: Any) -> GenerateRequest:
    """Makes a request with the body's sampling options and structured output, but no prompt."""
    fields = {name: getattr(body, name) for name in _COPIED} | overrides
    fields["stop"] = list(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop))
    if body.stream and body.prompt_logprobs is not None:
        raise InvalidRequest("prompt_logprobs cannot be streamed", "prompt_logprobs")
    fields["top_k"] = 0 if body.top_k == -1 else body.top_k
    if body.top_p == 0:
        fields |= {"top_p": None, "top_k": 1}
    request = GenerateRequest(keep_special_tokens=not body.skip_special_tokens)
    for name, value in (fields | _structured_output(body)).items():
        if value is not None:
            set_field(request, name, value)
    return request


def _dumps(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _structured_output(body: Sampled) -> dict[str, Any]:
    own, standard = body.structured_outputs, body.response_format
    loose = standard.definition if standard.type == "json_object" else None
    asked: list[tuple[str, Any]] = [
        ("json_schema", _dumps(loose) if loose else None),
        ("json_schema", None if own.definition is None else _dumps(own.definition)),
        ("json_object", own.json_object or (standard.type == "json_object" and not loose) or None),
        ("regex", own.regex),
        ("choice", None if own.choice is None else {"values": own.choice}),
        ("grammar", own.grammar),
        ("structural_tag", None if own.structural_tag is None else _dumps(own.structural_tag)),
        ("json_schema", _dumps(body.json_schema) if body.json_schema else None),
        ("json_object", body.json_object or None),
        ("regex", body.regex or None),
        ("choice", {"values": body.choice} if body.choice else None),
        ("grammar", body.grammar or None),
        ("structural_tag", _dumps(body.structural_tag) if body.structural_tag else None),
    ]
    if standard.type == "json_schema":
        if standard.json_schema is None:
            raise InvalidRequest("response_format.json_schema is missing", "response_format")
        asked.append(("json_schema", _dumps(standard.json_schema.definition)))
    if standard.type == "structural_tag":
        tag = {"structures": standard.structures, "triggers": standard.triggers}
        asked.append(("structural_tag", _dumps(tag)))
    asked = [(name, value) for name, value in asked if value is not None]
    if len(asked) > 1:
        raise InvalidRequest("give only one response_format or kind of structured_outputs")
    strict = standard.json_schema.strict if standard.json_schema else None
    return _with_white_space(dict(asked), own) | {"strict_schema": strict}


def _with_white_space(asked: dict[str, Any], own: StructuredOutputs) -> dict[str, Any]:
    """vLLM's two options become the schema's own."""
    style: dict[str, Any] = {"whitespace_pattern": own.whitespace_pattern}
    if own.disable_any_whitespace or own.whitespace_pattern == "":
        style = {"whitespace_pattern": None, "whitespace_flexible": False}
    elif own.whitespace_pattern is None:
        return asked
    if not (text := '{"type": "object"}' if "json_object" in asked else asked.get("json_schema")):
        return asked
    schema = parse_object("json_schema", text)
    if isinstance(given := schema.get("x-guidance", {}), dict):
        schema["x-guidance"] = given | style
    return {"json_schema": _dumps(schema)}


def _part_text(part: ContentPart) -> str:
    return part.text or part.refusal if part.type in _TEXT_PARTS else placeholder_for(part.type)


def _is_blank(part: BaseModel) -> bool:
    return part.model_fields_set <= {"type"} and dict(part).get("type", "text") in _TEXT_PARTS


def _check_question(body: Conversation) -> None:
    """Only the newest message can be refused, as a client cannot take back the others."""
    if not body.messages or (last := body.messages[-1]).role != "user":
        return
    check_content(last, "messages")
    parts = [] if isinstance(last.content, str) else last.content
    unread = (part.type for part in parts if part.type not in _TEXT_PARTS)
    check_question(unread, body.messages, bool(body.tools), "messages")


def _message(message: Message) -> ChatMessage:
    content, blocks = message.content, message.thinking_blocks
    if not isinstance(content, str):
        blocks = blocks or content
        content = "\n".join(_part_text(p) for p in content if "thinking" not in p.type)
    thinking = "\n".join(block.thinking for block in blocks if block.thinking)
    return ChatMessage(
        role=message.role,
        content=content,
        name=message.name,
        reasoning=message.reasoning or message.reasoning_content or thinking,
        tool_call_id=message.tool_call_id,
        tool_calls=[
            ToolCall(id=call.id, name=call.function.name, arguments=_dumps(call.function.arguments))
            for call in message.tool_calls
        ],
    )
