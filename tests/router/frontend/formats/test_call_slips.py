"""In every family: drafts of calls, slips that have one reading, and calls that have none."""

import pytest

from tests.support.call_writers import EVERY, JSON, ONE_CALL_ONLY, PAIRS, XML
from tests.support.published_chats import needs_templates

pytestmark = needs_templates

DRAFT, FINAL, NOW = ("save", {"body": "draft"}), ("save", {"body": "final"}), ("now", {})
BOTH = ("save", {"body": "tea", "count": 3})
QUOTE = '<|"|>'
THINKERS = [name for name in EVERY if name not in ONE_CALL_ONLY]


def changed(text, old, new):
    assert old in text
    return text.replace(old, new, 1)


def with_arguments(family, arguments, *others):
    return changed(family.write(("save", {"a": 1}), *others), '{"a": 1}', arguments)


def assert_runs(reading, *calls):
    assert (reading.calls, reading.text, reading.runs) == (list(calls), "", True)


def assert_nothing_runs(reading):
    assert all(values is None for _, values in reading.calls)
    assert reading.calls or reading.text
    assert not reading.runs


@pytest.mark.parametrize("name", THINKERS)
def test_a_draft_is_reasoning_beside_the_real_call(family, name):
    each = family(name)
    draft, final = each.write(DRAFT), each.write(FINAL)
    broken_off = draft[: draft.index("draft") + 3]
    for thought in f"Say {draft} or better.", f"Say {draft}", f"Say {draft}\n", broken_off:
        reading = each.read(each.think + thought + each.end_think + final)
        assert_runs(reading, FINAL)
        assert reading.reasoning == thought
    assert_runs(each.read(f"{each.think}{draft} No, rather {final}"), FINAL)
    reading = each.read(f"{each.think}{draft}{each.end_think}Saving.{final}")
    assert (reading.calls, reading.text, reading.reasoning) == ([FINAL], "Saving.", draft)


@pytest.mark.parametrize("name", THINKERS)
def test_a_draft_runs_only_if_the_thinking_ends_with_it(family, name):
    each = family(name)
    draft = each.write(DRAFT, NOW)
    for end in "", "\n", each.end_think:
        reading = each.read(f"{each.think}So{draft}{end}")
        assert_runs(reading, DRAFT, NOW)
        assert reading.reasoning == "So"
    for thought in f"{draft} But no.", draft[: draft.index("draft") + 3]:
        reading = each.read(f"{each.think}{thought}{each.end_think}I will not.")
        assert (reading.calls, reading.reasoning, reading.text) == ([], thought, "I will not.")
    cut = each.read(each.think + draft, max_tokens=len(each.encode(each.think + draft)))
    assert (cut.calls, cut.reasoning) == ([], draft)


@pytest.mark.parametrize("name", THINKERS)
def test_the_end_of_thinking_is_part_of_a_string_unless_a_budget_forced_it(family, name):
    each = family(name)
    call = ("save", {"body": f"fi{each.end_think}nal"})
    written = each.think + each.write(call)
    assert_runs(each.read(written), call)
    assert_runs(each.read(written, thinking_token_budget=9), FINAL)


def test_harmonys_analysis_may_hold_a_draft(family):
    each = family("gpt-oss")
    draft = changed(each.write(DRAFT), "commentary", "analysis")
    assert_runs(each.read(draft), DRAFT)
    reading = each.read(f"{draft}<|end|><|start|>assistant{each.write(FINAL)}")
    assert_runs(reading, FINAL)
    assert reading.reasoning == '{"body": "draft"}'
    reading = each.read(f"{draft}<|end|><|start|>assistant<|channel|>final<|message|>No.")
    assert (reading.calls, reading.text) == ([], "No.")


JSON_SLIPS = {
    '{"body": "a\nb\tc\x01"}': {"body": "a\nb\tc\x01"},
    '{"tags": [1, 2,], "more": {"a": 1 , } ,}': {"tags": [1, 2], "more": {"a": 1}},
    "{'body': 'it's \"so\"\\x21', 'tags': (True, None)}": {
        "body": 'it\'s "so"!',
        "tags": [True, None],
    },
    '{body: "tea" "count": 3}': BOTH[1],
    r'{"body": "\d+ \users \'"}': {"body": r"\d+ \users '"},
    r'"{\"body\": \"tea\", \"count\": 3,}"': BOTH[1],
    '{"tags": [{} {}]}': {"tags": [{}, {}]},
    '{"body": "tea", "count": 3}}': BOTH[1],
    "null": {},
}
UNREADABLE_JSON = [
    '{"body": tea}',
    '{"body": "say "hi" now"}',
    '{"body": "tea", "count": }',
    '{"body": "tea"}, "count": 3}',
    '{"body": "tea}',
    '{"body"}',
    '{"ratio": NaN}',
    '{"tags": ["a" "b"]}',
    '{"tags": [1, 2}',
    '{"tags": ' + "[" * 99 + "]" * 99 + "}",
    '["tea"]',
    '"tea"',
    "body=tea",
]


@pytest.mark.parametrize("name", JSON)
def test_json_is_mended_where_it_has_one_reading(family, name):
    each = family(name)
    for written, values in JSON_SLIPS.items():
        assert_runs(each.answer(with_arguments(each, written)), ("save", values))
    for written in UNREADABLE_JSON:
        assert_nothing_runs(each.answer(with_arguments(each, written)))


@pytest.mark.parametrize("name", JSON)
def test_valid_json_passes_as_it_was_written(family, name):
    written = '{ "body" :"\\u00e9\\/é",\n  "tags":[ 1.50e+2 ,{} ]\n}'
    assert family(name).answer(with_arguments(family(name), written)).sent[0].text == written


def test_the_object_around_the_arguments(family):
    each = family("qwen3")
    for written in (
        '{"arguments": {"body": "final"}, "name": "save"}',
        '{{"name": "save", "arguments": {"body": "final"}}}',
        "{'name': 'save', 'args': {'body': 'final'},}",
        '```json\n{"name": "save", "arguments": {"body": "final"}}\n```',
    ):
        assert_runs(each.answer(f"<tool_call>\n{written}\n</tool_call>"), FINAL)
    for written in (
        '{"name": "save", "body": "tea"}',
        '{"name": "save"',
        '{"name": "save", "arguments": {',
    ):
        reading = each.answer(f"<tool_call>{written}</tool_call>")
        assert (reading.calls, reading.text) == ([], written)


@pytest.mark.parametrize("name", XML + PAIRS)
def test_a_tagged_value_may_be_a_python_literal(family, name):
    each = family(name)
    spelled = {"tags": "['a', None,]", "quiet": "False", "more": "{'b': True}", "body": "['a']"}
    values = {"tags": ["a", None], "quiet": False, "more": {"b": True}, "body": "['a']"}
    assert_runs(each.answer(each.write(("save", spelled))), ("save", values))
    assert_runs(each.answer(each.write(("save", {"tags": "[1, 2"}))), ("save", {"tags": [1, 2]}))
    # The tool can say what is wrong with these, and nothing of them is lost.
    for kept in {"tags": "[a, b]", "more": "{} or so"}, {"tags": "['a", "title": "it's"}:
        assert_runs(each.answer(each.write(("save", kept))), ("save", kept))


@pytest.mark.parametrize(
    "written",
    [
        '<function name="save">\n<parameter name="body">\ntea</parameter><parameter count>3',
        "<function=save\n<parameter=body\ntea\n</parameter>\n<parameter= count >\n3\n</function>",
        '{"name": "save", "arguments": {"body": "tea", "count": 3}}',
    ],
)
def test_xml_in_another_dialect(family, written):
    assert_runs(family("qwen3_coder").answer(f"<tool_call>\n{written}\n</tool_call>"), BOTH)


@pytest.mark.parametrize("name", XML + PAIRS)
def test_any_one_tag_may_be_missing(family, name):
    each = family(name)
    written = each.write(BOTH, FINAL)
    tags = ["</parameter>" + "\n" * ("qwen" in name)]
    tags.append("</invoke>" if "minimax" in name else "</function>")
    if name in PAIRS:
        suffix = ":opensource" * (name == "hy3")
        names = ["arg_value", "/arg_value", "/arg_key", "/tool_call"]
        tags = [f"<{tag}{suffix}>" for tag in names]
    for tag in tags:
        parts = written.split(tag)
        for index in range(1, len(parts)):
            slipped = tag.join(parts[:index]) + tag.join(parts[index:])
            assert_runs(each.answer(slipped), BOTH, FINAL)


@pytest.mark.parametrize("name", XML + PAIRS)
def test_json_may_stand_for_the_tags(family, name):
    each = family(name)
    closer = each.tokenizer.spelling(each.chats.model.tool_call.close)
    written = '{"name": "save", "arguments": {"body": "final"}}'
    assert_runs(each.answer(f"{each.opener}\n{written}\n{closer}"), FINAL)
    assert_nothing_runs(each.answer(f'{each.opener}{{"name": "save", "body": "a"}}{closer}'))


@pytest.mark.parametrize("name", XML)
def test_json_may_stand_for_the_parameters(family, name):
    each = family(name)
    written = each.write(("save", {}), NOW)
    at = written.index(">", written.index("save")) + 1
    assert_runs(each.answer(f'{written[:at]}\n{{"body": "final"}}{written[at:]}'), FINAL, NOW)
    for slip in '{"body": tea}', "{} <parameter=body>tea</parameter>":
        reading = each.answer(written[:at] + slip + written[at:])
        assert ("save", {}) not in reading.calls
        assert "tea" in reading.text


@pytest.mark.parametrize("name", XML + PAIRS)
def test_a_tagged_call_loses_no_argument_unnoticed(family, name):
    each = family(name)
    written = each.write(BOTH)
    for cut in "body", "tea", "count", "3":
        assert_nothing_runs(each.answer(written[: written.rindex(cut)]))
    assert_nothing_runs(each.answer(written[: written.index("body")].rpartition("<")[0]))
    start = written.rindex("<", 0, written.index("body"))
    assert_nothing_runs(each.answer(written[:start] + " tea " + written[start:]))


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ("(body:«tea«,count:3)", BOTH[1]),
        ('(body="tea", count=3)', BOTH[1]),
        ("{body=«tea«, count = 3}", BOTH[1]),
        ("{body=http://a}", {"body": "http://a"}),
        ("{more:{body=a:1}}", {"more": {"body=a": 1}}),
        ("({body:«tea«,count:3})", BOTH[1]),
        ("{body:«tea«count:3}", BOTH[1]),
        ("{count:3 body:«tea«,}", BOTH[1]),
        ("{body: 'tea, it's {hot}'}", {"body": "tea, it's {hot}"}),
        ("{body:«a « b«,tags:['x', True]}", {"body": f"a {QUOTE} b", "tags": ["x", True]}),
        ("{count:3body:«tea«}", BOTH[1]),
        ("{tags:[«a««b«]}", {"tags": ["a", "b"]}),
        ("{body:«a«, b«}", {"body": f"a{QUOTE}, b"}),
        ("{body:tea, milk}", None),
        ("{body:«tea}", None),
        ("{body:tea«}", None),
        ("{body:«tea«},count:3}", None),
        ("{more:{b:", None),
        ("{", None),
    ],
)
def test_gemmas_slips(family, written, values):
    written = f"<|tool_call>call:save{written}<tool_call|>".replace("«", QUOTE)
    reading = family("gemma-4").answer(written)
    if values:
        assert_runs(reading, ("save", values))
    else:
        assert_nothing_runs(reading)


@pytest.mark.parametrize("name", ["kimi-k2-thinking", "deepseek-v3.1", "hy3", "minimax-m2"])
def test_calls_may_lack_their_section(family, name):
    each = family(name)
    written = each.write(FINAL, NOW).removeprefix(each.opener).lstrip()
    for calls in written, written[: written.rindex("<")]:
        assert_runs(each.answer(calls), FINAL, NOW)
        if name != "minimax-m2":  # whose tags are text
            assert_runs(each.read(f"{each.think}Go.{calls}"), FINAL, NOW)


@pytest.mark.parametrize("name", ["qwen3", "deepseek-v3.1", "kimi-k2-thinking"])
def test_one_bad_call_spoils_no_other(family, name):
    each = family(name)
    written = each.write(DRAFT, ("save", {"a": 1}), FINAL)
    unsent = each.answer(changed(written, '{"a": 1}', '{"a": oops}'))
    assert (unsent.calls, unsent.runs) == ([DRAFT, FINAL], True)
    assert '{"a": oops}' in unsent.text
    begun = each.answer(changed(written, '{"a": 1}', '{"a": 1, "b": oops}'))
    assert (begun.calls, begun.runs) == ([DRAFT, ("save", None), FINAL], False)
    assert "oops}" in begun.text


@pytest.mark.parametrize("name", [name for name in EVERY if name != "gpt-oss"])
def test_text_after_a_call_is_kept(family, name):
    reading = family(name).answer(family(name).write(FINAL) + "\nDone <b>now</b>.")
    assert (reading.calls, reading.text, reading.runs) == ([FINAL], "Done <b>now</b>.", True)
