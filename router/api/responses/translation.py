"""From a request to /v1/responses to the chat that means the same."""

from paceline.router.api.openai.bodies import ChatBody, Message, ResponseFormat
from paceline.router.api.openai.placeholders import check_question
from paceline.router.api.openai.translation import check_content
from paceline.router.api.responses import history, items
from paceline.router.api.responses.bodies import ResponsesBody
from paceline.router.api.responses.items import ConfigurationUpdate, TextFormat
from paceline.router.api.responses.tools import Toolbox
from paceline.router.core.errors import InvalidRequest

_REFUSED = {
    "previous_response_id": history.STATELESS,
    "conversation": history.STATELESS,
    "background": "nothing is stored here, so stream the reply or wait for it",
}


def as_chat(body: ResponsesBody, toolbox: Toolbox) -> ChatBody:
    _check(body)
    system = [Message(role="system", content=body.instructions)] if body.instructions else []
    messages, tools = [*system, *history.chat_messages(body.items)], toolbox.functions()
    check_question(history.unread_in_question(body.items), messages, bool(tools), "input")
    if body.reasoning.context == "current_turn":
        messages = history.without_earlier_reasoning(messages)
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


def _check(body: ResponsesBody) -> None:
    for name, reason in _REFUSED.items():
        if getattr(body, name):
            raise InvalidRequest(f"{name} is not supported; {reason}", name)
    if body.multi_agent.get("enabled"):
        raise InvalidRequest("multi_agent is not supported", "multi_agent")
    if not (body.input or body.instructions):
        raise InvalidRequest("the prompt is empty; give input", "input")
    for last in body.items[-1:]:
        if isinstance(last, items.Message) and last.role == "user":
            check_content(last, "input")
    if body.max_output_tokens is not None and body.max_output_tokens < 1:
        raise InvalidRequest("max_output_tokens must be at least 1", "max_output_tokens")


def _response_format(shape: TextFormat) -> ResponseFormat:
    if shape.type != "json_schema":
        return ResponseFormat(type=shape.type)
    if shape.definition is None:
        raise InvalidRequest("text.format.schema is missing", "text.format.schema")
    schema = {"schema": shape.definition, "strict": shape.strict}
    return ResponseFormat.model_validate({"type": shape.type, "json_schema": schema})
