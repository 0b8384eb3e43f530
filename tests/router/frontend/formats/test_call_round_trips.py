"""Seeded fuzzing of every family's reader, with its published template as the writer."""

import random
import re

import pytest

from paceline.router.frontend.formats.chat_format import Call
from tests.support.call_writers import (
    CUT,
    EVERY,
    ONE_CALL_ONLY,
    PAIRS,
    XML,
    assert_starts_json,
)
from tests.support.published_chats import needs_templates

pytestmark = needs_templates

ROUNDS = 25
WORDS = ["a", "word", " ", "\n", "\n\n", "\t", "\r", "\x01", "é", "🦊", "7", "true", "\\n", "\\u00"]
WORDS += [*"\"'\\{}[]():,<>=`", "```json", "</", "<b>"]
TAGS = ["</function>", "</parameter>", "</invoke>", "<parameter=other>", "<function=other>"]
TAGS += ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@pytest.fixture(params=EVERY)
def each(request, family):
    return family(request.param)


def markers_of(family):
    """Whatever a call of this family is made of."""
    written = family.write(("save", {"body": "x"}))
    found = re.findall(r"<[^<>]*>", written + family.end_think)
    return sorted({tag for tag in found if "body" not in tag and "save" not in tag} | {*TAGS})


def some_text(rng, tags):
    """A tag has a word after it, as two in a row may spell a call's real end."""
    parts = [
        f"{rng.choice(tags)}{rng.choice([' x ', 'y '])}"
        if rng.random() < 0.3
        else rng.choice(WORDS)
        for _ in range(rng.randrange(8))
    ]
    return "".join(parts) + rng.choice(["", "", rng.choice(tags)])


def some_value(rng, text, depth=0):
    kinds = [text, lambda: rng.choice([0, -7, 2.5, 1e-9, True, False])]
    if depth < 2:
        kinds.append(lambda: [some_value(rng, text, depth + 1) for _ in range(rng.randrange(3))])
        kinds.append(lambda: {k: some_value(rng, text, depth + 1) for k in rng.sample("ab", 1)})
    return rng.choice(kinds)()


def some_call(rng, text):
    values = {"body": text(), "title": text(), "count": rng.randint(-9, 99), "ratio": rng.random()}
    values |= {"quiet": rng.random() < 0.5, "note": f"n{text()}x"}
    values |= {"tags": [some_value(rng, text)], "more": {"name": some_value(rng, text)}}
    keys = rng.sample(sorted(values), rng.randrange(4))
    return ("save", {key: values[key] for key in keys})


def spelled_out(written, rng):
    """Markers within values are marked by a cut, which half of the replies keep."""
    return written if rng.random() < 0.5 else written.replace(CUT, "")


def test_any_arguments_that_a_template_writes_are_read_back(each):
    rng = random.Random(each.name)
    # Gemma's quote token, before a comma or a bracket, does end a string.
    tags = [f"<{CUT}{tag[1:]}" for tag in markers_of(each) if tag != '<|"|>']
    for _ in range(ROUNDS):
        count = 1 if each.name in ONE_CALL_ONLY else rng.randint(1, 2)
        calls = [some_call(rng, lambda: some_text(rng, tags)) for _ in range(count)]
        written = each.write(*calls).replace("\\ue000", CUT)
        reading = each.answer(spelled_out(written, rng))
        assert (reading.calls, reading.text, reading.runs) == (uncut(calls), "", True), written


def uncut(value):
    if isinstance(value, str):
        return value.replace(CUT, "")
    if isinstance(value, dict):
        return {key: uncut(item) for key, item in value.items()}
    return type(value)(map(uncut, value)) if isinstance(value, list | tuple) else value


def test_a_string_may_hold_a_whole_call_or_any_end_of_one(each):
    shown = each.write(("save", {"count": 1, "title": "x"}))
    ends = [shown[found.start() :] for found in re.finditer("<", shown)][-3:]
    for body in [f"Write {text} like so." for text in (shown, shown * 2, *ends)]:
        if each.name == "gemma-4":
            body = body.replace('<|"|>', f'<{CUT}|"|>')
        calls = [("save", {"body": body, "title": "t"}), ("now", {})]
        calls = calls[: 1 if each.name in ONE_CALL_ONLY else 2]
        reading = each.answer(each.write(*calls))
        assert (reading.calls, reading.text) == (uncut(calls), ""), body


def events_of(family, tokens, longest, whole):
    """Straight from the reader, with the text between added tokens cut to a length."""
    request, tokenizer = family.request, family.tokenizer
    reader, text = request.chat_format.reader(request, request.tools), ""
    for token in [*tokens, None]:
        if token is None or tokenizer.added_id(tokenizer.spelling(token)):
            for start in range(0, len(text), longest):
                reader.write(text[start : start + longest])
            text = ""
        if token is not None and reader.is_marker(token):
            reader.mark(token, tokenizer.spelling(token))
        elif token is not None:
            reader.count(token)
            text += tokenizer.decode([token], keep_special=True)
    reader.flush(whole)
    return reader.take(), reader.left_call_open, reader.reasoning_tokens


def test_a_damaged_reply_reads_the_same_however_it_is_cut(each):
    rng, tags = random.Random(each.name), markers_of(each)
    for _ in range(ROUNDS):
        first, second = (each.write(some_call(rng, lambda: some_text(rng, tags))) for _ in "12")
        thought = rng.choice([first, first + "Hm", ""])
        tokens = each.encode(each.think + thought + rng.choice(["", each.end_think]) + second)
        for _ in range(rng.randrange(4)):
            moved = tokens.pop(rng.randrange(len(tokens)))
            tokens.insert(rng.randrange(len(tokens)), rng.choice([moved, *tokens]))
        tokens, whole = tokens[: rng.choice([None, rng.randrange(len(tokens))])], rng.random() < 0.7
        events, *ending = events_of(each, tokens, 1, whole)
        for longest in 5, 999:
            assert events_of(each, tokens, longest, whole) == (events, *ending)
        for call in (event for event in events if isinstance(event, Call)):
            assert_starts_json(call.text)


def test_a_call_that_is_cut_short_never_looks_like_another(each):
    call = ("save", {"body": "a b", "count": 12, "tags": ["x"]})
    tokens = each.encode(written := each.write(call))
    before = len(each.encode(each.end_think)) if each.can_think and not each.think else 0
    for length in range(1, len(tokens), 3):
        reading = each.answer(written, max_tokens=before + length)
        assert reading.calls in ([], [("save", None)], [call])
        assert not reading.runs


def test_a_long_string_streams(each):
    long = "some words " * 60
    for values in {"body": long}, {"note": long}, {"tags": [{"a": long}]}:
        written = each.write(("save", values))
        (sent,) = each.answer(written[: written.rindex("words")], ends=False).sent
        assert sent.text.count("some words") == 59


@pytest.mark.parametrize("name", XML + PAIRS)
def test_a_value_that_spells_the_next_parameter_is_read_as_that(family, name):
    """The template writes the same text for both, so no reader could tell them apart."""
    each, call = family(name), ("save", {"body": "1st", "title": "2nd"})
    written = each.write(call)
    body = written[written.index("1st") : written.index("2nd")] + "2nd"
    assert each.write(("save", {"body": body})) == written
    assert each.answer(written).calls == [call]
