"""Calls as models really write them: unfinished, unmarked, or in the middle of thinking."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.common.grammars import GrammarCompiler
from paceline.proto.inference_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from paceline.router.errors import InvalidRequest
from paceline.router.frontend.formats.call_reader import WholeCharacters
from tests.checkpoints import EOS
from tests.support.chats import BARE, CALLS, FIRST, ONE_CALL, STRICT, XML, Chats, calls_of
from tests.support.features import CALL


@pytest.fixture(params=ONE_CALL)
def chats(request, granite_copy):
    return Chats(granite_copy, request.param)


def accepts(chats, written, **options):
    grammar = chats.request(**options).parameters.grammar
    matcher = GrammarCompiler(chats.model).compile(grammar)
    return matcher.consume_tokens(chats.encode(written)) and matcher.is_accepting()


def one_parameter(schema, strict=False):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    return [{"name": "f", "parameters": parameters, "strict": strict}]


def xml_call(value):
    return f"\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"


def test_every_way_to_open_a_call_is_read(chats):
    for written in ONE_CALL[chats.style]:
        for options in {}, {"tools": STRICT}:
            choice = chats.read(f"<think>a</think>\n\n|{written}", **options)
            assert (calls_of(choice), choice.text, choice.reasoning) == (CALLS[:1], "", "a")
            assert choice.finish_reason == FINISH_REASON_TOOL_CALLS


def test_a_call_may_interrupt_thinking(chats):
    for options in {}, {"tools": STRICT}, {"tool_choice": "required"}:
        choice = chats.read(f"<think>ab{ONE_CALL[chats.style][0]}", **options)
        assert (calls_of(choice), choice.reasoning, choice.text) == (CALLS[:1], "ab", "")
        assert chats.reasoning_tokens == len(chats.encode("ab"))


def test_a_marker_that_is_only_mentioned_stays_reasoning(granite_copy):
    chats, thought = Chats(granite_copy, "json"), f"Use <tool_call> tags around {FIRST}."
    choice = chats.read(f"<think>{thought}</think>No.")
    assert (choice.reasoning, choice.text, calls_of(choice)) == (thought, "No.", [])
    assert chats.reasoning_tokens == len(chats.encode(thought))


def test_a_call_outlasts_the_thinking_budget(granite_copy):
    choice = Chats(granite_copy, "json").read(f"<think><tool_call>{FIRST[:40]}</think>{FIRST[40:]}")
    assert calls_of(choice) == CALLS[:1]


def test_answers_that_resemble_calls_stay_text_and_stream(chats):
    for text in (
        '{"name": "Ann", "age": 3} it is',
        '[{"city": "Oslo", "name": "weather"}]',
        f"Write {BARE} to call it.",
        "a < b, <function=absent> and <function foo at 0x1>",
        "Use the <think> tag here.",
        " \n [1, 2] or so",
    ):
        choice = chats.read(text)
        assert (choice.text, choice.reasoning, calls_of(choice)) == (text, "", [])
        assert (choice.finish_reason, chats.pieces[-1].choices[0].text) == (FINISH_REASON_STOP, "")


def test_no_call_to_a_strict_tool_gets_past_its_grammar(chats):
    """Split into other tokens, an opener does not wake the grammar."""
    for written in ONE_CALL[chats.style][1:]:
        letters = "|".join(written.replace("|", "").removesuffix("\n</tool_call>"))
        if chats.encode(letters)[:9] != chats.encode(written)[:9]:
            assert calls_of(chats.read(letters)) == CALLS[:1]
            choice = chats.read(letters, tools=STRICT)
            assert (calls_of(choice), choice.text) == ([], letters.replace("|", ""))
    assert accepts(chats, ONE_CALL[chats.style][0], tools=STRICT)


def test_nor_does_one_that_follows_a_free_tools_call(granite_copy):
    written = f'[{{"arguments": {{}}, "name": "now"}}, {FIRST.replace("3", "0")}]'
    assert Chats(granite_copy, "list").read(written, tools=STRICT).text == written


def test_beside_a_strict_tool_the_others_stay_free(chats):
    tools = [
        {"name": "weather", "parameters": {"$ref": "#/nowhere"}},
        {"name": "f", "strict": True},
    ]
    assert all(accepts(chats, written, tools=tools) for written in ONE_CALL[chats.style])


@pytest.mark.parametrize(
    ("style", "written"),
    [
        ("xml", XML.replace("</function>", "")),
        ("xml", XML.replace("</parameter>\n", "")),
        ("xml", XML.replace("</parameter>\n", "").replace("</function>", "")),
        ("xml", XML.replace("\n", "")),
        ("json", FIRST[:-2]),
        ("json", '{"name": "weather", "arguments": {"days": 3, "city": "a\\"}<b>'),
    ],
)
def test_what_a_finished_call_left_open_is_closed(granite_copy, style, written):
    chats = Chats(granite_copy, style)
    for end in "", "</tool_call>":
        assert calls_of(chats.read(f"<tool_call>\n{written}{end}")) == CALLS[:1]


def test_a_stop_id_makes_a_call_only_of_one_that_is_whole(chats):
    written = ONE_CALL[chats.style][0]
    cut = chats.read(written, stop_token_ids=chats.encode("b"))
    assert (len(cut.tool_calls), cut.finish_reason) == (1, FINISH_REASON_STOP)
    assert chats.read(written, stop_token_ids=[EOS]).finish_reason == FINISH_REASON_TOOL_CALLS


def test_a_call_that_is_cut_short_is_not_closed(chats):
    (call,) = chats.read(ONE_CALL[chats.style][0], stop="days").tool_calls
    assert call.arguments.rstrip('", ') == '{"city": "a\\"}<b>'


NULLABLE = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (NULLABLE, "75001", "75001"),
        (NULLABLE, "Paris", "Paris"),
        (NULLABLE, "None", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "integer"]}, "7.5", "7.5"),
        ({"anyOf": [{"enum": ["None", "1"]}, {"type": "null"}]}, "None", "None"),
        ({"allOf": [{"const": "1"}]}, "1", "1"),
        ({"type": "string", "format": "date"}, "2024-02-29", "2024-02-29"),
        ({"type": "string"}, "<parameter=b> </parameter>", "<parameter=b> </parameter>"),
        ({"type": "number"}, "7", 7),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({}, "Paris", "Paris"),
        ({}, "True", True),
    ],
)
def test_an_xml_value_takes_only_a_type_that_its_schema_allows(
    granite_copy, schema, written, value
):
    chats, tools = Chats(granite_copy, "xml"), one_parameter(schema)
    assert accepts(chats, xml_call(written), tools=tools, tool_name="f")
    for options in [{"tool_name": "f"}, {}][: 1 if "<" in written else 2]:
        choice = chats.read(f"<tool_call>{xml_call(written)}", tools=tools, **options)
        assert calls_of(choice) == [("f", {"a": value})]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": ["string", "null"], "minLength": 2, "maxLength": 3},
        {"type": "string", "pattern": "^[0-9]{2}$"},
        {"anyOf": [{"type": "string", "maxLength": 1}, {"type": "integer", "minimum": 50}]},
        {"enum": ["1", 2, None]},
    ],
)
def test_whatever_a_strict_xml_call_may_hold_is_valid(granite_copy, schema):
    chats, rng = Chats(granite_copy, "xml"), random.Random(0)
    options = {"tools": one_parameter(schema, strict=True), "parallel_tool_calls": False}
    compiled = GrammarCompiler(chats.model).compile(chats.request(**options).parameters.grammar)
    for _ in range(10):
        matcher, tokens = compiled.deep_copy(), [CALL]
        while matcher.consume_token(tokens[-1]) and not matcher.is_stopped():
            legal = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            tokens.append(int(rng.choice(legal)))
        ((_, arguments),) = calls_of(chats.read(tokens, **options))
        jsonschema.validate(arguments["a"], schema)


def test_a_look_ahead_is_skipped_unless_the_tool_is_strict(chats):
    def tools(strict):
        city = {"type": "string", "pattern": "^(?!x).*$"}
        parameters = {"properties": {"city": city, "days": {}}}
        return [{"name": "weather", "parameters": parameters, "strict": strict}]

    written = ONE_CALL[chats.style][0].removeprefix("<tool_call>")
    assert accepts(chats, written, tools=tools(False), tool_choice="required")
    with pytest.raises(InvalidRequest, match=r"weather\.parameters .*: #/properties/city/pattern"):
        chats.request(tools=tools(True))


def test_a_strict_xml_tool_is_refused_for_what_spans_parameters(granite_copy):
    parameters = {"properties": {"a": {}, "b": {}}, "minProperties": 1}
    with pytest.raises(InvalidRequest, match=r"tools\.f\.parameters.*minProperties"):
        Chats(granite_copy, "xml").request(
            tools=[{"name": "f", "parameters": parameters, "strict": True}]
        )


def test_llama_needs_no_marker_for_a_required_call_or_beside_an_answer(granite_copy):
    chats = Chats(granite_copy, "llama")
    assert not chats.request(tool_choice="required").options.require_tool_call
    assert all(accepts(chats, written, tool_choice="required") for written in ONE_CALL["llama"])
    assert not accepts(chats, BARE.replace("3", "0"), tool_choice="required")
    shaped = {"json_schema": {"type": "object", "properties": {"name": {"const": "Ann"}}}}
    for written, calls in (BARE, CALLS[:1]), ('{\n "name": "Ann"}', []):
        assert accepts(chats, written, **shaped)
        assert calls_of(chats.read(written, **shaped)) == calls


def test_newlines_after_thinking_are_no_part_of_a_shaped_answer(chats):
    assert chats.read("<think>a</think>\n\n{}", json_object=True).text == "{}"
    assert chats.read("<think>a</think>\n\n\nb", tools=[], regex="\nb").text == "\nb"
    answer = json.dumps({"a": XML})
    assert chats.read(answer, json_object=True).text == answer


def test_call_ids_follow_the_prompt_and_the_seed(granite_copy):
    chats = Chats(granite_copy, "json")

    def identifier(content, seed):
        messages = [{"role": "user", "content": content}]
        return chats.read(ONE_CALL["json"][0], messages=messages, seed=seed).tool_calls[0].id

    assert identifier("a", 1) == identifier("a", 1)
    assert len({identifier("a", 1), identifier("b", 1), identifier("a", 2)}) == 3


def test_half_a_pair_in_a_call_reaches_the_client_as_a_character(chats):
    tools = [{"name": "weather", "parameters": {"properties": {"days": {"type": "array"}}}}]
    written = ONE_CALL[chats.style][0].replace("3", r'["\ud83c", "\ud83c\udf0a"]')
    ((_, arguments),) = calls_of(chats.read([*chats.encode(written), EOS], tools=tools))
    assert arguments["days"] == ["\ufffd", "🌊"]


@given(
    st.lists(st.sampled_from(["\ud83c", "\udf0a", "\\", "ud83c"])).map("".join), st.integers(0, 30)
)
def test_only_lone_surrogates_are_replaced_however_the_text_is_cut(value, cut):
    text, mender = json.dumps(value), WholeCharacters()
    mended = mender.push(text[:cut]) + mender.push(text[cut:]) + mender.flush()
    assert json.loads(mended) == value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
