"""Translates a request to /v1/responses to the chat that means the same.

Invariant: no item that carries its own content is refused, since a client cannot take back what its
history holds.
"""

import json
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from pydantic import TypeAdapter, ValidationError

from paceline.router.errors import InvalidRequest, TooLarge
from paceline.router.frontend.apis.responses.bodies import (
    CallItem,
    CallOutput,
    ConfigurationUpdate,
    Content,
    FoundTools,
    Item,
    Message,
    ReasoningItem,
    ResponsesBody,
    TextFormat,
)
from paceline.router.frontend.apis.responses.tools import (
    Toolbox,
    custom_arguments,
    full_name,
    members,
)
from paceline.router.frontend.apis.shared import bodies as chat
from paceline.router.frontend.apis.shared.placeholders import (
    as_record,
    check_question,
    is_unread,
    placeholder,
    text_of_other,
)
from paceline.router.frontend.apis.shared.translation import chat_tokens, check_content
from paceline.router.frontend.apis.shared.turn_bodies import (
    Other,
    as_messages,
    ignored,
    tool_result,
)
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.formats.chat_format import Call, Event, Reasoning, Text
from paceline.router.frontend.http.exchange import Exchange

_STATELESS = "nothing is stored here, so send the whole conversation as input"
# Another server's bookkeeping. The answer after a web search has its gist.
# fmt: off
_NEVER_SHOWN = {
    "web_search_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response",
    "reasoning_deadline", "compaction_trigger",
}
# fmt: on
_SUMMARIES = "compaction", "compaction_summary", "context_compaction"
# Where a call that another server ran keeps its result.
_RESULT_FIELDS = {
    "mcp_call": ("output", "error"),
    "file_search_call": ("results",),
    "code_interpreter_call": ("outputs",),
    "image_generation_call": ("result",),
}
_NOT_ARGUMENTS = {"status", "execution", "pending_safety_checks"}
_CONTENT: TypeAdapter[Content] = TypeAdapter(Content)
_REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "background": "nothing is stored here, so stream the reply or wait for it",
}
_INSTRUCTING = "system", "developer"
_USUAL_REPLY_SHARE = 8  # of the context, is freed for a reply that has no limit

_Part = Event | chat.Message


def as_chat(body: ResponsesBody, toolbox: Toolbox) -> chat.ChatBody:
    _check(body)
    system = [chat.Message(role="system", content=body.instructions)] if body.instructions else []
    messages, tools = [*system, *_chat_messages(body.items)], toolbox.functions()
    check_question(_unread_in_question(body.items), messages, bool(tools), "input")
    if body.reasoning.context == "current_turn":
        messages = _without_earlier_reasoning(messages)
    effort, text = body.reasoning.effort, body.text
    for update in (item for item in body.items if isinstance(item, ConfigurationUpdate)):
        effort, text = update.reasoning.effort or effort, update.text or text
    return body.as_chat(
        messages=messages,
        max_tokens=body.max_output_tokens,
        tools=tools,
        tool_choice=toolbox.choice(),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=_response_format(text.format),
        reasoning_effort=effort,
        logprobs=body.wants_logprobs,
        top_logprobs=body.top_logprobs,
    )


async def fitted(body: chat.ChatBody, engine: Engine, exchange: Exchange) -> chat.ChatBody:
    """Leaves out the oldest turns of a chat that would overflow, for `truncation: "auto"`.

    Instructions, the last question and the last step after it stay, even if they overflow.
    """
    context, messages = engine.validator.max_length, body.messages
    question = max((at for at, each in enumerate(messages) if each.role == "user"), default=-1)
    # A cut never parts a call from its result.
    cuts = [
        at
        for at, each in enumerate(messages)
        if each.role == ("user" if at <= question else "assistant")
    ]

    def since(cut: int) -> chat.ChatBody:
        kept = [
            each
            for at, each in enumerate(messages)
            if at >= cut or at == question or each.role in _INSTRUCTING
        ]
        return body.model_copy(update={"messages": kept, "clamp_max_tokens": True})

    def fits(cut: int, usual_reply: int) -> bool:
        reply = min(body.max_tokens or usual_reply, context // 2)
        try:
            return len(chat_tokens(since(cut), engine.validator)) + reply <= context
        except TooLarge:
            return False

    def search() -> chat.ChatBody:
        if not cuts or fits(0, usual_reply=1):
            return since(0)
        room = context // _USUAL_REPLY_SHARE
        return since(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda at: fits(at, room))])

    return await engine.off_loop(search, len(exchange.body))


def _check(body: ResponsesBody) -> None:
    for name, reason in _REFUSED.items():
        if getattr(body, name):
            raise InvalidRequest(f"{name} is not supported; {reason}", name)
    if body.multi_agent.get("enabled"):
        raise InvalidRequest("multi_agent is not supported", "multi_agent")
    if not (body.input or body.instructions):
        raise InvalidRequest("the prompt is empty; give input", "input")
    for last in body.items[-1:]:
        if isinstance(last, Message) and last.role == "user":
            check_content(last, "input")
    if body.max_output_tokens is not None and body.max_output_tokens < 1:
        raise InvalidRequest("max_output_tokens must be at least 1", "max_output_tokens")


def _response_format(shape: TextFormat) -> chat.ResponseFormat:
    if shape.type != "json_schema":
        return chat.ResponseFormat(type=shape.type)
    if shape.definition is None:
        raise InvalidRequest("text.format.schema is missing", "text.format.schema")
    schema = {"schema": shape.definition, "strict": shape.strict}
    return chat.ResponseFormat.model_validate({"type": shape.type, "json_schema": schema})


def _chat_messages(items: Sequence[Item]) -> list[chat.Message]:
    """The items of one of the assistant's turns make one message, unless two texts meet."""
    if any(isinstance(last, Other) and last.type == "compaction_trigger" for last in items[-1:]):
        message = "input of type 'compaction_trigger' is not supported; ask for a summary instead"
        raise InvalidRequest(message, "input")
    runs: list[list[_Part]] = [[]]
    for part in (part for item in items for part in _parts(item)):
        if runs[-1] and type(part) is type(runs[-1][-1]) is Text:
            runs.append([])
        runs[-1].append(part)
    return [message for run in runs for message in as_messages(run)]


def _without_earlier_reasoning(messages: Sequence[chat.Message]) -> list[chat.Message]:
    question = max((at for at, each in enumerate(messages) if each.role == "user"), default=0)
    earlier = [each.model_copy(update={"reasoning": ""}) for each in messages[:question]]
    return [*earlier, *messages[question:]]


def _unread_in_question(items: Sequence[Item]) -> Iterator[str]:
    for last in items[-1:]:
        if isinstance(last, Message) and last.role == "user" and isinstance(last.content, list):
            yield from (p.type for p in last.content if isinstance(p, Other) and is_unread(p))


def _parts(item: Item) -> Iterator[_Part]:
    match item:
        case Message(role="") | Other(type="item_reference"):
            message = f"input has an item_reference, or a message with no role; {_STATELESS}"
            raise InvalidRequest(message, "input")
        case Message(role="assistant"):
            yield Text(_text(item.content))
        case Message():
            yield chat.Message(role=item.role, content=_text(item.content))
        case ReasoningItem():
            if text := _text(item.content) or _text(item.summary):  # or it is only encrypted
                yield Reasoning(text)
        case CallItem():
            yield Call(_arguments(item), 0, full_name(item.namespace, item.name), item.call_id)
        case CallOutput(output=output):
            text = as_record(output) if isinstance(output, dict) else _text(output)
            yield tool_result(item.call_id, text)
        case FoundTools():
            names = ", ".join(each.name for each in members(item.tools))
            yield tool_result(item.call_id, f"Tools found: {names or 'none'}.")
        case Other() if item.type not in _NEVER_SHOWN:
            yield from _other_parts(item)


def _arguments(call: CallItem) -> str:
    if call.type == "custom_tool_call":
        return custom_arguments(call.input)
    return call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)


def _other_parts(item: Other) -> Iterator[_Part]:
    """The API names each tool's items NAME_call and NAME_call_output, so new ones are read too."""
    kind, fields = item.type, item.fields
    call_id = str(fields.get("call_id") or fields.get("id") or "")
    if kind.endswith("_call") or kind == "program":
        yield from _other_call(item, call_id)
    elif kind.endswith("_output"):
        yield tool_result(call_id, as_record(fields.get("output", fields.get("result", fields))))
    elif kind in _SUMMARIES:
        yield chat.Message(role="user", content=placeholder("encrypted summary of earlier turns"))
    elif kind == "current_time_reminder":
        yield chat.Message(role="system", content=f"It is now {fields.get('current_time')}.")
    elif text := _loose_text(fields.get("content", fields.get("text", ""))):
        author = f"From {fields['author']}:\n" if "author" in fields else ""
        yield chat.Message(role="user", content=author + text)
    else:
        ignored.note("item of type", kind)


def _other_call(item: Other, call_id: str) -> Iterator[_Part]:
    fields, results = item.fields, _RESULT_FIELDS.get(item.type, ())
    given = {k: v for k, v in fields.items() if k not in _NOT_ARGUMENTS and k not in results}
    name = fields.get("name") or item.type.removesuffix("_call")
    yield Call(as_record(fields.get("arguments", given)), 0, str(name), call_id)
    if item.type == "image_generation_call":
        yield tool_result(call_id, placeholder("image"))
    elif results:
        yield tool_result(call_id, "\n".join(as_record(fields[k]) for k in results if k in fields))


def _loose_text(content: object) -> str:
    try:
        return _text(_CONTENT.validate_python(content))
    except ValidationError:
        return as_record(content)


def _text(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(
        text_of_other(part) if isinstance(part, Other) else part.text or part.refusal
        for part in content
    )
