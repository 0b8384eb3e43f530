import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.router.errors import TooLarge
from paceline.router.frontend import parsing
from paceline.router.frontend.parsing import MAX_COMPOUNDS, MAX_VALUES, parse_json

AWKWARD = st.lists(st.sampled_from([*'\\"[{,:u', "ud83c", "é", "🦊"]), max_size=6).map("".join)
VALUES = st.recursive(
    st.integers(0, 9) | AWKWARD,
    lambda inner: st.lists(inner) | st.dictionaries(AWKWARD, inner),
    max_leaves=12,
)


def compounds(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(compounds, value.values()))
    return 1 + sum(map(compounds, value)) if isinstance(value, list) else isinstance(value, str)


@settings(max_examples=40)
@given(VALUES)
def test_what_is_in_strings_does_not_count(value):
    text, count = json.dumps([value]), compounds([value])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "MAX_COMPOUNDS", count)
        assert parse_json("it", text) == [value]
        patch.setattr(parsing, "MAX_COMPOUNDS", count - 1)
        with pytest.raises(TooLarge):
            parse_json("it", text)


@pytest.mark.parametrize(("item", "most"), [("[]", MAX_COMPOUNDS), ("0", MAX_VALUES)])
def test_too_many_values_are_refused_unparsed(item, most, monkeypatch):
    monkeypatch.delattr(parsing, "_parse")
    with pytest.raises(TooLarge, match=f"over {most} "):
        parse_json("it", "[" + f"{item}," * most + f"{item}]")


@given(st.lists(st.sampled_from(["\ud83c", "\udf0a", "\\", "ud83c", "a", "🦊"])).map("".join))
def test_half_a_surrogate_pair_is_replaced_as_utf16_decoders_do(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_json("it", json.dumps({"a": text})) == {"a": expected}


def test_long_numbers_are_refused_unparsed(monkeypatch):
    monkeypatch.setattr(parsing, "MAX_DIGITS", 200_000)
    numbers = ["9" * 4000] * 51
    assert parse_json("it", json.dumps(numbers)) == numbers
    with pytest.raises(TooLarge, match="over 200000 digits"):
        parse_json("it", f"[{','.join(numbers)}]")


@pytest.mark.parametrize("shift", range(8))
def test_a_long_text_is_read_alike_wherever_its_pieces_end(shift, monkeypatch):
    text = "\n" * shift + '🦊\\",[\ud83c\\' * 6000
    monkeypatch.setattr(parsing, "MAX_COMPOUNDS", 3)
    assert parse_json("it", json.dumps([text, "a"])) == [text.replace("\ud83c", "\ufffd"), "a"]
    with pytest.raises(TooLarge):
        parse_json("it", json.dumps([text, "a", "b"]))
