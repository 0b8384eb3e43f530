"""Whatever an agent's history holds becomes a chat, and a field is read, ignored or refused."""

import json
import logging
import typing
from collections.abc import Iterable
from types import UnionType

import pytest
from anthropic.types.beta import BetaContentBlockParam, beta_tool_result_block_param
from openai.types.beta import BetaResponseInputItemParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

from paceline.router.errors import InvalidRequest
from paceline.router.frontend.apis.anthropic import translation as anthropic
from paceline.router.frontend.apis.anthropic.bodies import MessagesBody
from paceline.router.frontend.apis.responses import translation as responses
from paceline.router.frontend.apis.responses.bodies import ResponsesBody
from paceline.router.frontend.apis.responses.tools import Toolbox
from paceline.router.frontend.apis.shared import turn_bodies
from paceline.router.frontend.apis.shared.placeholders import placeholder

DATA = "iVBORw0K" * 200
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
PDF = {"type": "document", "source": {"type": "base64", "data": DATA}}
INPUT_IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{DATA}"}
CALL = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
NEW = {"type": "hologram", "text": {"a": 1}, "content": 7, "source": [DATA]}


def user(*content):
    return {"role": "user", "content": list(content) or "Hi"}


def assistant(*content):
    return {"role": "assistant", "content": list(content) or "Yes"}


def result(*content):
    return {"type": "tool_result", "tool_use_id": "c", "content": list(content)}


def text(words):
    return {"type": "text", "text": words}


def function(name, **more):
    return {"type": "function", "name": name, **more}


def from_messages(*messages, **fields):
    body = MessagesBody.from_fields({"messages": list(messages), **fields})
    return anthropic.as_chat(body, can_think=True)


def from_items(*items, **fields):
    body = ResponsesBody.from_fields({"input": list(items), **fields})
    return responses.as_chat(body, Toolbox(body))


def said(chat):
    return [(each.role, each.content) for each in chat.messages]


def offered(chat):
    return [each.function.name for each in chat.tools]


def examples(hint):
    """One value for each member of a union, with every field of an object filled in."""
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, UnionType):
        return [each for member in members for each in examples(member)]
    if origin is typing.Literal:
        return [members[0]]
    if is_typeddict(hint):
        fields = {name: examples(each) for name, each in get_type_hints(hint).items()}
        return [{name: values[0] for name, values in fields.items() if values}]
    if origin in (list, Iterable):
        return [examples(members[0])[:1]]
    if origin is dict or hint is object:
        return [{}]
    return {str: ["a"], int: [1], float: [1.0], bool: [True]}.get(hint, [])


def test_every_block_of_anthropics_sdk_can_stand_anywhere_in_a_history():
    blocks = examples(BetaContentBlockParam) + examples(beta_tool_result_block_param.Content)
    assert {"search_result", "tool_reference", "compaction"} < {each["type"] for each in blocks}
    for block in (*blocks, IMAGE, PDF, NEW):
        system = {"role": "system", "content": [block]}
        for place in (user(block), assistant(block), system, user(result(block))):
            chat = from_messages(user(), assistant(CALL), place, user(text("On")))
            assert said(chat)[-1] == ("user", "On")
            assert DATA not in chat.model_dump_json()


def test_every_item_of_openais_sdk_can_stand_in_a_history():
    items = examples(ResponseInputItemParam) + examples(BetaResponseInputItemParam)
    assert {"additional_tools", "local_shell_call", "agent_message"} < {e["type"] for e in items}
    screenshot = {"type": "computer_call_output", "output": {"image_url": INPUT_IMAGE["image_url"]}}
    for item in (*items, NEW, screenshot, user(INPUT_IMAGE, NEW)):
        if item.get("type") != "item_reference":
            chat = from_items(user(), item, user(text("On")))
            assert said(chat)[-1] == ("user", "On")
            assert DATA not in chat.model_dump_json()


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        (IMAGE, placeholder("image")),
        (PDF | {"title": "Plan"}, f"Plan\n{placeholder('document')}"),
        ({"type": "document", "source": {"type": "text", "data": "Words"}}, "Words"),
        (
            {"type": "document", "source": {"type": "content", "content": [text("Words"), IMAGE]}},
            f"Words\n{placeholder('image')}",
        ),
        (
            {"type": "search_result", "title": "Sky", "source": "a.org", "content": [text("Blue")]},
            "Sky\na.org\nBlue",
        ),
        ({"type": "tool_reference", "tool_name": "look"}, "The tool look is available."),
        ({"type": "browser_state", "tabs": []}, '{"type": "browser_state", "tabs": []}'),
        ({"type": "note", "text": "Words"}, "Words"),
        (NEW, placeholder("content of type 'hologram'")),
    ],
)
def test_a_block_in_a_tool_result_is_read_or_said_to_be_missing(block, shown):
    chat = from_messages(user(), assistant(CALL), user(result(text("See:"), block)))
    assert said(chat)[-1] == ("tool", f"See:\n{shown}")


@pytest.mark.parametrize(
    ("convert", "image", "tool"),
    [(from_messages, IMAGE, {"name": "look"}), (from_items, INPUT_IMAGE, function("look"))],
)
def test_only_a_plain_question_about_a_picture_is_refused(convert, image, tool):
    with pytest.raises(InvalidRequest, match="image' is not supported; this model reads only text"):
        convert(user(image))
    for chat in (convert(user(image), user()), convert(user(image), tools=[tool])):
        assert said(chat)[0] == ("user", placeholder("image"))


def test_another_servers_tool_is_a_call_and_its_result():
    found = {"type": "web_search_result", "title": "Sky", "encrypted_content": "x"}
    search = CALL | {"type": "server_tool_use"}
    answer = result(found) | {"type": "web_search_tool_result"}
    chat = from_messages(user(), assistant(search, answer, text("Blue")), user())
    record = '[{"type": "web_search_result", "title": "Sky"}]'
    assert said(chat)[1:4] == [("assistant", ""), ("tool", record), ("assistant", "Blue")]
    assert chat.messages[1].tool_calls[0].id == chat.messages[2].tool_call_id == "c"

    shell = {"type": "local_shell_call", "call_id": "s", "action": {"command": ["ls"]}}
    remote = {"type": "mcp_call", "id": "m", "name": "roll", "arguments": "{}", "output": "6"}
    output = {"type": "local_shell_call_output", "id": "s", "output": "a.txt"}
    _, ran, listed, rolled, six = from_items(user(), shell, output, remote).messages
    assert json.loads(ran.tool_calls[0].function.arguments)["action"] == {"command": ["ls"]}
    assert (listed.tool_call_id, listed.content) == ("s", "a.txt")
    assert (rolled.tool_calls[0].function.name, six.tool_call_id, six.content) == ("roll", "m", "6")


def test_a_summary_stands_for_the_turns_before_it():
    summary, failed = {"type": "compaction", "content": "So far"}, {"type": "compaction"}
    chat = from_messages(user(), assistant(summary, text("Next")), user(), assistant(failed))
    assert said(chat)[:3] == [("user", "So far"), ("assistant", "Next"), ("user", "Hi")]


def test_a_system_message_changes_tools_and_effort_and_may_expire():
    def change(kind, **tool):
        return {"type": f"tool_{kind}", "tool": tool}

    changes = [change("removal", name="a"), change("addition", definition={"name": "c"})]
    lasting = {"role": "system", "content": changes, "output_config": {"effort": "low"}}
    brief = {"role": "system", "content": "Hurry", "clear_at": "next_user_message"}
    asked = {"tools": [{"name": "a"}, {"name": "b"}], "output_config": {"effort": "high"}}
    chat = from_messages(user(), lasting, brief, **asked)
    assert (offered(chat), chat.reasoning_effort) == (["b", "c"], "low")
    assert said(chat)[-1] == ("system", "Hurry")
    assert "Hurry" not in str(said(from_messages(user(), brief, assistant(), user())))


@pytest.mark.parametrize("shape", [str, lambda words: [text(words)]])
def test_the_billing_header_is_dropped_from_either_shape_of_system(shape):
    chat = from_messages(user(), system=shape("x-anthropic-billing-header: cch=1;\nBe brief."))
    assert said(chat)[0] == ("system", "Be brief.")


def test_thinking_between_tools_begins_at_a_result():
    def thinks(*messages):
        chat = from_messages(*messages, thinking={"type": "between_tools"})
        return chat.chat_template_kwargs["enable_thinking"]

    assert (thinks(user()), thinks(user(), assistant(CALL), user(result()))) == (False, True)


def test_items_add_find_and_withdraw_tools():
    space = {"type": "namespace", "name": "sky", "tools": [function("c")]}
    added = {"type": "additional_tools", "role": "developer", "tools": [function("b")]}
    search = {"type": "tool_search_call", "call_id": "s", "arguments": {"query": "c"}}
    found = {"type": "tool_search_output", "call_id": "s", "tools": [space, {"type": "mcp"}]}
    tools = [function("a"), function("b"), {"type": "tool_search", "execution": "client"}]
    history = added, user(), search, found, found
    chat = from_items(*history, tools=tools)
    assert offered(chat) == ["a", "b", "tool_search", "sky__c"]
    assert chat.messages[1].tool_calls[0].function.name == "tool_search"

    def update(**tools):
        return {"type": "configuration_update", "tools": tools, "reasoning": {"effort": "low"}}

    chat = from_items(*history, update(remove=[space, function("a")]), tools=tools)
    assert (offered(chat), chat.reasoning_effort) == (["b", "tool_search"], "low")
    kept = [{"reference": function("b")}, {"definition": function("d")}]
    assert offered(from_items(*history, update(replace=kept), tools=tools)) == ["b", "d"]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [function("b")]}
    chat = from_items(user(), tools=tools, tool_choice=allowed)
    assert (offered(chat), chat.tool_choice) == (["b"], "required")


@pytest.mark.parametrize(("context", "kept"), [("all_turns", "Hm"), ("current_turn", "")])
def test_reasonings_context_says_whether_earlier_turns_keep_theirs(context, kept):
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]}
    turn = user(), thought, assistant()
    chat = from_items(*turn, *turn, reasoning={"context": context})
    assert [each.reasoning for each in chat.messages[1::2]] == [kept, "Hm"]


@pytest.fixture
def logged(monkeypatch, caplog):
    monkeypatch.setattr(turn_bodies.ignored, "note", turn_bodies.IgnoredNames().note)
    caplog.set_level(logging.WARNING, turn_bodies.logger.name)
    return caplog


def test_an_unknown_field_at_any_depth_is_ignored_and_logged_once(logged):
    def with_extra(value, name):
        return value | {name: "a secret"}

    message = with_extra(user(with_extra(text("Hi"), "in_part")), "in_message")
    for convert, options in ((from_messages, "output_config"), (from_items, "reasoning")) * 2:
        asked = {options: with_extra({"effort": "low"}, "in_options"), "on\ntop": "a secret"}
        assert convert(message, **asked) == convert(user(), **{options: {"effort": "low"}})
    assert len(logged.messages) == len(set(logged.messages)) == 7  # both have a Message
    assert all(name in logged.text for name in ("in_part", "in_message", "in_options", r"on\ntop"))
    assert "secret" not in logged.text


def test_the_logged_names_are_few_and_short(logged):
    for batch in range(3):
        from_items(user(), **{f"{batch} {n} {'x' * 999}": 1 for n in range(200)})
    assert len(logged.messages) == turn_bodies.MOST_LOGGED + 1
    assert max(map(len, logged.messages)) < 200


@pytest.mark.parametrize(
    ("convert", "fields", "name"),
    [
        *(
            (from_items, {"tools": [{"type": kind}]}, kind)
            for kind in ("mcp", "file_search", "code_interpreter", "image_generation", "new_tool")
        ),
        (from_items, {"tools": [function("a")] * 2}, "repeated"),
        (from_items, {"prompt": {"id": "a"}}, "prompt"),
        (from_items, {"context_management": [{"type": "compaction"}]}, "context_management"),
        (from_items, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (from_items, {"multi_agent": {"enabled": True}}, "multi_agent"),
        (from_items, {"input": [user(), {"type": "compaction_trigger"}]}, "compaction_trigger"),
        (from_items, {"input": [{"id": "msg_1"}]}, "item_reference"),
        (from_messages, {"thread": {"type": "create"}}, "thread"),
        (from_messages, {"container": "a"}, "container"),
        (from_messages, {"compaction": {"type": "summarize"}}, "compaction"),
        (from_messages, {"resumption": {"token": "a"}}, "resumption"),
        (from_messages, {"guided_regex": "a"}, "use structured_outputs.regex"),
        (from_messages, {"system": [text(5)]}, "system.0.text"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(convert, fields, name):
    with pytest.raises(InvalidRequest, match=name):
        convert(user(), **fields)
