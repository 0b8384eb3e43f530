"""gpt-oss's messages, as the model writes them and as Harmony's own library does."""

import json
import random

import openai_harmony as harmony
import pytest

from paceline.proto.inference_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from paceline.router.errors import InvalidRequest
from tests.support.chats import HELLO, STRICT, calls_of
from tests.support.published_chats import needs_templates

pytestmark = needs_templates

THOUGHT = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
OSLO = '<|message|>{"city": "Oslo"}<|call|>'
HEADERS = [
    "<|channel|>commentary to=functions.weather <|constrain|>json",
    "<|channel|>commentary to=functions.weather json",
    "<|channel|>commentary to=functions.weather",
    " to=functions.weather<|channel|>commentary <|constrain|>json",
    " to=functions.weather<|channel|>commentary",
]
LOOSE_HEADERS = [
    "<|channel|>analysis to=functions.weather code",
    "<|channel|>commentary to=weather<|constrain|>json",
    "<|channel|>commentary to=functions.weather<|channel|>commentary",
]
CONTINUED = {
    "messages": [*HELLO, {"role": "assistant", "content": "1,"}],
    "continue_final_message": True,
}


@pytest.fixture
def chats(published):
    return published("gpt-oss")


@pytest.mark.parametrize("header", HEADERS + LOOSE_HEADERS)
def test_a_call_is_read_under_any_header(chats, header):
    for before, reasoning in (THOUGHT, "Hm"), ("", ""):
        choice = chats.read(before + header + OSLO)
        assert (calls_of(choice), choice.text) == ([("weather", {"city": "Oslo"})], "")
        assert (choice.reasoning, chats.reasoning_tokens) == (reasoning, len(reasoning))
        assert choice.finish_reason == FINISH_REASON_TOOL_CALLS
    written = f"Hm<|end|><|start|>assistant{header}{OSLO}".removesuffix("<|call|>")
    assert chats.allows(written, tools=STRICT) == (header in HEADERS)
    assert not chats.allows(written.replace("city", "town"), tools=STRICT)


def test_no_call_gets_past_the_grammar_inside_the_analysis(chats):
    choice = chats.read(f"Hm{HEADERS[0]}<|message|>{{}}", tools=STRICT)
    assert (calls_of(choice), choice.reasoning[:2]) == ([], "Hm")


def test_what_the_library_renders_is_read(chats):
    def said(channel, text):
        message = harmony.Message.from_role_and_content(harmony.Role.ASSISTANT, text)
        return message.with_channel(channel)

    call = said("commentary", '{"city": "Oslo"}').with_recipient("functions.weather")
    messages = [said("analysis", "Hm"), said("analysis", "So"), said("commentary", "Looking.")]
    messages.append(call.with_content_type("<|constrain|>json"))
    encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
    written = "".join(encoding.decode(encoding.render(each)) for each in messages)
    choice = chats.read(written.removeprefix("<|start|>assistant"))
    assert (choice.reasoning, choice.text) == ("Hm\nSo", "Looking.")
    assert calls_of(choice) == [("weather", {"city": "Oslo"})]
    enders = {encoding.decode([each]) for each in encoding.stop_tokens_for_assistant_actions()}
    assert set(map(chats.tokenizer.spelling, chats.model.eos_ids)) == enders


def test_a_stop_string_does_not_match_a_header(chats):
    written = f"{THOUGHT}<|channel|>final<|message|>The final word"
    for keep in False, True:
        choice = chats.read(written, stop=["final", "assistant"], keep_special_tokens=keep)
        assert (choice.reasoning, choice.text, choice.stop_string) == ("Hm", "The ", "final")


def test_a_client_may_name_the_stop_tokens(chats):
    choice = chats.read(HEADERS[0] + OSLO, stop_token_ids=chats.model.eos_ids[:])
    assert choice.finish_reason == FINISH_REASON_TOOL_CALLS


def test_no_text_is_lost_to_a_missing_or_spelled_marker(chats):
    assert chats.read("Just words.").text == "Just words."
    choice = chats.read("<|channel|>analysis<|message|>Hm<|channel|>final<|message|>Yes")
    assert (choice.reasoning, choice.text) == ("Hm", "Yes")
    spelled = [token for letter in HEADERS[0] + OSLO for token in chats.encode(letter)]
    choice = chats.read(chats.encode("<|channel|>final<|message|>") + spelled)
    assert (choice.text, choice.finish_reason) == (HEADERS[0] + OSLO, FINISH_REASON_STOP)


@pytest.mark.parametrize("tools", [[], [{"name": "now"}]], ids=len)
def test_after_its_budget_the_model_cannot_reason_again(chats, tools):
    options = {"tools": tools, "thinking_token_budget": 2}
    before = "Hm<|end|><|start|>assistant<|channel|>"
    assert chats.allows(f"{before}final<|message|>Any text.<|return|>", **options)
    assert not chats.allows(f"{before}analysis", **options)
    assert not chats.allows("Hmm", **options)
    assert chats.allows(f"{before}commentary to=functions.now", **options) == bool(tools)


def test_any_structured_output_is_the_final_message_or_continues_it(chats):
    for options in {"thinking_token_budget": 1}, CONTINUED:
        options = {"tools": [], "regex": "\n[a-c]{3}", **options}
        text = chats.read(chats.sampled(random.Random(0), **options), **options).text
        assert (len(text), text.strip("abc")) == (4, "\n")


def test_each_result_follows_its_own_call(chats):
    calls = [{"id": name, "name": name} for name in ("first", "second")]
    turn = {"role": "assistant", "content": "Looking.", "reasoning": "Hm", "tool_calls": calls}
    results = [{"role": "tool", "content": n, "tool_call_id": n} for n in ("second", "first")]
    shown = chats.prompt([*HELLO, turn, *results]).split("<|start|>")[4:-1]
    assert shown.pop(0) == "assistant<|channel|>analysis<|message|>Hm\n\nLooking.<|end|>"
    for name in "first", "second":
        assert shown.pop(0).startswith(f"assistant to=functions.{name}<")
        assert shown.pop(0).startswith(
            f"functions.{name} to=assistant<|channel|>commentary<|message|>{json.dumps(name)}"
        )


def test_a_choice_may_have_a_default_that_is_no_string(chats):
    tool = {"name": "f", "parameters": {"properties": {"a": {"enum": [1, 2], "default": 2}}}}
    assert "a?: any, // default: 2" in chats.prompt(HELLO, tools=[tool])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template_kwargs": {"builtin_tools": ["python"]}}, "builtin_tools are not"),
        ({"tools": [], "require_tool_call": True}, "needs a chat with tools"),
        ({"json_object": True, "grammar_from_first_token": True}, "starts by reasoning"),
        ({"tool_choice": "required", **CONTINUED}, "message that is continued"),
        ({"messages": "Hi", "tools": None, "thinking_token_budget": 9}, "needs a chat"),
    ],
)
def test_what_cannot_be_had_is_refused(chats, options, message):
    with pytest.raises(InvalidRequest, match=message):
        chats.request(**options)
