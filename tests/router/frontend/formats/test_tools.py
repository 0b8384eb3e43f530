"""Reasoning and tool calls in each format: the prompt, the grammar, and reading the reply."""

import json
import random

import jsonschema
import numpy as np
import pytest

from paceline.common.grammars import GrammarCompiler, GrammarError
from paceline.proto.inference_pb2 import FINISH_REASON_TOOL_CALLS
from paceline.router.errors import InvalidRequest
from paceline.router.frontend.formats.chat_format import Call, Reasoning, Text
from tests.checkpoints import EOS
from tests.support.chats import CALLS, HELLO, WRITTEN, Chats, calls_of
from tests.support.features import CALL, END_CALL, END_THINK, THINK, TOOLS


@pytest.fixture(params=WRITTEN)
def chats(request, granite_copy):
    return Chats(granite_copy, request.param)


def test_reasoning_content_and_calls_are_split(chats):
    choice = chats.read(f"<think>\nab <tool_call></think>\n\nSure.{WRITTEN[chats.style]}")
    assert (choice.reasoning, choice.text) == ("ab <tool_call>", "Sure.")
    assert (calls_of(choice), choice.finish_reason) == (CALLS, FINISH_REASON_TOOL_CALLS)
    assert chats.reasoning_tokens == len(chats.tokenizer.encode("\nab <tool_call>"))
    assert len({call.id for call in choice.tool_calls}) == 2
    deltas = [call for piece in chats.pieces for call in piece.choices[0].tool_calls]
    assert len(deltas) > 4
    assert [call.name for call in deltas if call.id] == ["weather", "now"]
    assert calls_of(chats.read(WRITTEN[chats.style], parallel_tool_calls=False)) == CALLS[:1]


def test_events_keep_the_order_in_which_the_model_wrote(chats):
    chats.read(f"<think>ab</think>Sure.{WRITTEN[chats.style]}<tool_call>Done.")
    assert chats.events[:2] == [Reasoning("ab"), Text("Sure.")]
    calls, last = chats.events[2:-1], chats.events[-1]
    assert [(type(call), call.index) for call in calls] == [(Call, 0), (Call, 1)]
    assert [(call.name, json.loads(call.text)) for call in calls] == CALLS
    assert last == Text("Done.")


def test_the_ranks_get_the_markers_of_the_format(chats):
    thinking, call = chats.model.thinking, chats.model.tool_call
    assert (thinking.open, thinking.close, call.open) == (THINK, END_THINK, CALL)
    assert call.close == (0 if chats.style == "list" else END_CALL)


def test_what_is_no_call_stays_content(chats):
    assert chats.read("<tool_call>oh, {never} mind").text == "oh, {never} mind"
    assert chats.read(" <tool").text == " <tool"
    assert chats.read(WRITTEN[chats.style], tool_choice="none").text == WRITTEN[chats.style]
    stopped = chats.read("<think>a</think>b", stop="</think>")
    assert (stopped.reasoning, stopped.text, stopped.stop_string) == ("a", "", "</think>")


def test_granite_may_spell_its_marker_out(granite_copy):
    chats = Chats(granite_copy, "list")
    letters = [
        token for letter in " " + WRITTEN["list"] for token in chats.tokenizer.encode(letter)
    ]
    choice = chats.read(letters)
    assert (calls_of(choice), choice.text) == (CALLS, "")


@pytest.mark.parametrize("options", [{"tool_choice": "required"}, {"tool_name": "weather"}])
def test_whatever_the_grammar_allows_is_a_valid_call(chats, options):
    compiled = GrammarCompiler(chats.model).compile(chats.request(**options).parameters.grammar)
    natural = chats.tokenizer.encode(WRITTEN[chats.style])[1:]
    assert (compiled.validate_tokens(natural) == len(natural)) == ("tool_choice" in options)
    rng, names = random.Random(0), []
    for _ in range(30):
        matcher, tokens = compiled.deep_copy(), [CALL]
        while not matcher.is_stopped():
            legal = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            tokens.append(int(rng.choice(legal)))
            assert matcher.consume_token(tokens[-1])
        calls = calls_of(chats.read(tokens, **options))
        assert len(calls) == 1 or (calls and "tool_choice" in options)
        for name, arguments in calls:
            names.append(name)
            schema = next(tool for tool in TOOLS if tool["name"] == name).get("parameters")
            jsonschema.validate(arguments, schema or {"const": {}})
    assert set(names) == ({"weather", "now"} if "tool_choice" in options else {"weather"})


def test_a_json_answer_leaves_the_tools_callable(chats):
    compiled = GrammarCompiler(chats.model).compile(
        chats.request(json_object=True).parameters.grammar
    )
    for text, legal in (WRITTEN[chats.style], True), ('{"a": 1}', True), ("Hello", False):
        tokens = chats.tokenizer.encode(text)
        assert (compiled.validate_tokens(tokens) == len(tokens)) == legal


def test_only_a_strict_tool_is_refused_for_what_a_grammar_cannot_enforce(chats):
    def compile_for(strict):
        schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}, "required": ["a"]}
        tools = [{"name": "f", "parameters": schema, "strict": strict}]
        GrammarCompiler(chats.model).compile(
            chats.request(tools=tools, tool_name="f").parameters.grammar
        )

    compile_for(strict=False)
    with pytest.raises((GrammarError, InvalidRequest), match="uniqueItems"):
        compile_for(strict=True)


def test_a_call_cut_short_is_no_call_to_run_but_can_be_sent_back(chats):
    choice = chats.read(WRITTEN[chats.style], stop="days")
    assert choice.finish_reason != FINISH_REASON_TOOL_CALLS
    assert chats.request([*HELLO, {"role": "assistant", "tool_calls": choice.tool_calls}]).prompt


def test_earlier_calls_reach_the_prompt_and_their_text_stays_text(chats):
    call = {"id": "1", "name": "weather", "arguments": '{"city": "<|end|>"}'}
    history = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "9"},
    ]
    prompt = chats.request(history).prompt
    assert (prompt.count(CALL), prompt.count(EOS)) == (1, 3)
    assert prompt.count(END_CALL) == (chats.style != "list")
    assert '"arguments": {"city": "<|end|>"}' in chats.tokenizer.decode(prompt)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_name": "absent"}, "not in tools"),
        ({"tools": [], "tool_choice": "required"}, "offers no tools"),
        ({"tools": [{"name": 'a"b'}]}, "has a name, .a.b.,"),
        ({"tools": [{"name": "a", "parameters": "[" * 99 + "]" * 99}]}, "nested more than 64"),
        ({"regex": "a"}, "must be JSON"),
        ({"template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
    ],
)
def test_bad_tools(granite_copy, options, message):
    with pytest.raises(InvalidRequest, match=message):
        Chats(granite_copy, "json").request(**options)
