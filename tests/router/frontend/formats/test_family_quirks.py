"""What one family alone does, and its calls as models really write them."""

import random

import jsonschema
import pytest

from tests.support.chats import HELLO, calls_of
from tests.support.published_chats import FAMILIES, needs_templates

pytestmark = needs_templates

THINKS = {"template_kwargs": {"enable_thinking": True}}
QUOTE = '<|"|>'
BEGIN_ALL, _, SEPARATOR, BEGIN = FAMILIES["deepseek-v3.1"].plain.split()[4:8]
KIMI = "<|tool_calls_section_begin|><|tool_call_begin|>"
# A call that the model left unfinished, and what opens its thinking block.
UNFINISHED = {
    "glm-4.7": ("<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo", ""),
    "hy3-preview": (
        "<tool_calls><tool_call>weather<tool_sep><arg_key>city</arg_key><arg_value>Oslo",
        "",
    ),
    "minimax-m2": ("<minimax:tool_call>\n<invoke name=weather>\n<parameter name='city'>Oslo\n", ""),
    "deepseek-v3.1": (f'{BEGIN_ALL}{BEGIN}weather{SEPARATOR}{{"city": "Oslo', ""),
    "kimi-k2.5": (f'{KIMI} weather:7 <|tool_call_argument_begin|> {{"city": "Oslo', ""),
    "gemma-4": (f"<|tool_call>call:weather{{ city: {QUOTE}Oslo", "<|channel>thought\n"),
    "mimo-v2": ("<tool_call>\n<function=weather>\n<parameter=city>Oslo\n</function>", "<think>"),
}


def tool(schema, strict=False):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    return [{"name": "f", "parameters": parameters, "strict": strict}]


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_call_is_closed_even_amid_thinking(published, name):
    written, opener = UNFINISHED[name]
    choice = published(name).read(f"{opener}Hm{written}", **THINKS)
    assert (calls_of(choice), choice.reasoning) == ([("weather", {"city": "Oslo"})], "Hm")
    assert published(name).reasoning_tokens == len(published(name).encode(f"{opener}Hm")) - bool(
        opener
    )


@pytest.mark.parametrize("name", UNFINISHED)
def test_a_call_that_is_only_mentioned_stays_reasoning_or_text(published, name):
    chats, (written, opener) = published(name), UNFINISHED[name]
    closer = chats.tokenizer.spelling(chats.model.thinking.close)
    marker, thought = (
        chats.tokenizer.spelling(chats.model.tool_call.open),
        written.replace("weather", "absent"),
    )
    choice = chats.read(f"{opener}{thought}{closer}{marker}oh, never mind", **THINKS)
    assert (choice.text, calls_of(choice)) == ("oh, never mind", [])
    assert choice.reasoning == thought.replace(QUOTE, "")


def test_glm_reads_a_call_with_only_a_name_and_markers_in_a_value(published):
    chats = published("glm-4.7")
    for written in "<tool_call>now</tool_call></think>Yes", "</think><tool_call>now</tool_call>Yes":
        choice = chats.read(written)
        assert (calls_of(choice), choice.text, choice.reasoning) == ([("now", {})], "Yes", "")
    spelled = [token for letter in "</arg_value>" for token in chats.encode(letter)]
    tokens = chats.encode("</think><tool_call>f<arg_key>a</arg_key><arg_value><arg_key>") + spelled
    assert calls_of(chats.read(tokens, tools=tool({}))) == [("f", {"a": "<arg_key></arg_value>"})]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "\n1\n", "\n1\n"),
        ({"type": "array"}, '["\\"</parameter>"]', ['"</parameter>']),
    ],
)
def test_an_unpadded_xml_value_is_kept_whole(published, schema, written, value):
    chats, options = published("minimax-m2"), {"tools": tool(schema), "tool_name": "f"}
    written = f'<invoke name="f">\n<parameter name="a">{written}</parameter>\n</invoke>\n'
    written = f"</think><minimax:tool_call>\n{written}</minimax:tool_call>"
    assert chats.allows(written, **options)
    assert calls_of(chats.read(written, **options)) == [("f", {"a": value})]


@pytest.mark.parametrize("content", ["<think>", "</think>"])
def test_a_users_marker_does_not_decide_whether_deepseek_thinks(published, content):
    messages = [{"role": "user", "content": content}]
    choice = published("deepseek-r1-0528").read("<think>Hm</think>Yes", messages=messages)
    assert (choice.reasoning, choice.text) == ("Hm", "Yes")


@pytest.mark.parametrize("ids", [["functions.now:0", "functions.weather:1"], ["x", "y"], ["", ""]])
def test_kimi_sees_and_gives_ids_that_count_the_conversations_calls(published, ids):
    chats, pairs = published("kimi-k2"), list(zip(ids, ["now", "weather"], strict=True))
    turn = [{"role": "assistant", "tool_calls": [{"id": i, "name": name} for i, name in pairs]}]
    turn += [{"role": "tool", "tool_call_id": i, "content": name} for i, name in pairs]
    prompt = chats.prompt(messages := HELLO + turn * 2)
    for number, name in enumerate(["now", "weather"] * 2):
        assert f"<|tool_call_begin|>functions.{name}:{number}<" in prompt
        assert f"## Return of functions.{name}:{number}\n{name}" in prompt
    written = f"{KIMI}functions.now:0<|tool_call_argument_begin|>{{}}<|tool_call_end|>"
    assert chats.read(written, messages=messages).tool_calls[0].id == "functions.now:4"


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "75001", "75001"),
        ({"type": "integer"}, f"{QUOTE}7{QUOTE}", 7),
        ({"type": ["string", "integer"]}, f"{QUOTE}7{QUOTE}", "7"),
        ({}, f'{QUOTE}\\n"{{,{QUOTE}', '\\n"{,'),
        ({}, '"a\\n\\ud83c"', "a\n\ufffd"),
        (
            {},
            f"[ [], {{b: None, {QUOTE}c d{QUOTE}:-1.5e3,}}, x ]",
            [[], {"b": None, "c d": -1500}, "x"],
        ),
        ({}, "{b:[1,{c:2", {"b": [1, {"c": 2}]}),
    ],
)
def test_gemmas_values(published, schema, written, value):
    choice = published("gemma-4").read(f"<|tool_call>call:f{{a:{written}", tools=tool(schema))
    assert calls_of(choice) == [("f", {"a": value})]


def test_gemma_may_go_on_in_a_thought_that_the_prompt_opened(published):
    turn = [
        {"role": "assistant", "tool_calls": [{"name": "now"}]},
        {"role": "tool", "content": "9"},
    ]
    choice = published("gemma-4").read("thought\n<channel|>Yes", messages=HELLO + turn, **THINKS)
    assert (choice.reasoning, choice.text) == ("thought\n", "Yes")


@pytest.mark.parametrize("name", ["gemma-4", "glm-4.7"])
@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": ["string", "null"], "minLength": 2, "maxLength": 3},
        {"type": "string", "pattern": "^[0-9]{2}$"},
        {"anyOf": [{"type": "string", "maxLength": 1}, {"type": "integer", "minimum": 50}]},
        {"anyOf": [{"enum": ["", "a"]}, {"type": "object", "minProperties": 1}, {"const": [1]}]},
        {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
        {"type": "object", "additionalProperties": {"type": "null"}},
        {"properties": {"a:b": {"const": 1}, "c": {"$ref": "#/properties/a"}}, "required": ["a:b"]},
    ],
)
def test_whatever_a_strict_call_may_hold_is_valid(published, name, schema):
    chats, rng = published(name), random.Random(0)
    options = {"tools": tool(schema, strict=True), "tool_name": "f", "thinking_token_budget": 0}
    for _ in range(5):
        ((_, arguments),) = calls_of(chats.read(chats.sampled(rng, **options), **options))
        jsonschema.validate(arguments, options["tools"][0]["parameters"])


@pytest.mark.parametrize("name", ["gemma-4", "kimi-k2"])
def test_any_text_streams_in_whole_characters_and_can_be_forced(published, name):
    chats, text = published(name), " the  🦊\n\n日本語 é"
    assert chats.read(text).text == text
    assert not any("\ufffd" in piece.choices[0].text for piece in chats.pieces)
    options = {"tools": [], "choice": [text]}
    assert (
        chats.read(chats.sampled(random.Random(0), **options), **options).text.strip("\n") == text
    )
