"""Schemas become grammars whose every sentence `jsonschema` accepts.

zod_fields.json is what zod wrote; zod_fields.mjs says how.
"""

import json
import random
import re
from decimal import Decimal
from pathlib import Path

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from paceline.router.errors import InvalidRequest
from paceline.router.frontend.formats.schemas.enforceable import enforceable
from tests.router.frontend.formats.schemas.pydantic_fields import TYPES, schema_with

BYTES = LLTokenizer("byte")
ZOD = json.loads((Path(__file__).parent / "zod_fields.json").read_text())
WRITTEN = {name: schema_with(field) for name, field in TYPES.items()} | ZOD
SETS = ["set", "set of enum", "set of literal", "zod3 set"]
NOTHING_FITS = "zod3 cidr"  # it asks for both an IPv4 and an IPv6 range
NOT_PYTHONS_SYNTAX = ["zod3 emoji", "zod4 emoji"]
FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
RARE = [b"[x]", b'.ts"', b'mz"']  # some patterns wait for these
WEIGHTS = np.ones(256)
WEIGHTS[128:] = 0.02
WEIGHTS[list(b'"]},\\019')] = 8


def matcher_for(schema, strict=True):
    made = enforceable(schema, strict=strict, name="schema", style={"whitespace_flexible": False})
    matcher = LLMatcher(BYTES, LLMatcher.grammar_from_json_schema(made), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def sentences(schema, count=8):
    start, rng = matcher_for(schema), random.Random(0)
    for _ in range(count):
        matcher, text = start.deep_copy(), []
        while not matcher.is_stopped():
            legal = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:256])
            if not legal.size or (matcher.is_accepting() and rng.random() < 0.3):
                break
            more = list(rng.choice(RARE))
            if rng.random() < 0.97 or matcher.validate_tokens(more) < len(more):
                more = rng.choices(legal.tolist(), WEIGHTS[legal].tolist())
            text += more
            assert matcher.consume_tokens(more), matcher.get_error()
            assert len(text) < 20_000, bytes(text[:300])
        yield bytes(text).decode()


def allows(schema, value, strict=True):
    text = value if isinstance(value, bytes) else pydantic.TypeAdapter(object).dump_json(value)
    matcher = matcher_for(schema, strict)
    return matcher.consume_tokens(list(text)) and matcher.is_accepting()


def check_sentences(schema, count=8):
    # Read exactly: a double would round some numbers onto an exclusive bound.
    exact = json.loads(json.dumps(schema), parse_float=Decimal)
    validator = jsonschema.validators.validator_for(schema)
    checker = validator(exact, format_checker=FORMATS)
    for text in sentences(schema, count):
        checker.validate(json.loads(text, parse_float=number))


def number(text):
    return float(text) if re.search(r"[eE][+-]?\d{4}", text) else Decimal(text)


@pytest.mark.parametrize("library", ["pydantic", "zod3", "zod4"])
def test_what_the_libraries_write_is_accepted_and_every_reply_fits(library):
    names = [name for name in ZOD if name.startswith(library)] or TYPES
    for name in sorted(set(names) - {*SETS, NOTHING_FITS, *NOT_PYTHONS_SYNTAX}):
        try:
            check_sentences(WRITTEN[name])
        except Exception as error:
            error.add_note(name)
            raise


@pytest.mark.parametrize(
    "name",
    [
        *("date", "time", "datetime", "UUID", "UUID1", "UUID4", "IPv4Address", "IPv6Address"),
        *("tagged union", "tagged union with defaults", "dict of enum", "dict of uuid"),
    ],
)
def test_pydantic_reads_the_replies(name):
    model = pydantic.create_model("Model", v=(TYPES[name], ...))
    for text in sentences(WRITTEN[name] | {"additionalProperties": False}, 20):
        model.model_validate(json.loads(text))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("datetime", "2000-02-29T23:59:59.5+01:00", "2000-01-01T00:00:60Z"),
        ("tagged union", {"kind": "puppy", "friend": {"kind": "cat", "lives": 9}}, {"kind": "cow"}),
        ("tagged union with defaults", {"kind": "bird"}, {}),
        ("dict of enum", {"blue": 1}, {"green": 1}),
        ("zod4 record", {"any name": 1.5}, {"a": "b"}),
        ("zod4 recordOfLength", {"abc": 1}, {"abcd": 1}),
        ("zod4 duration", "P1Y2MT3S", "P1DT"),
        ("zod4 hostname", "a.example.org", "a." * 127 + "a"),
        ("zod4 emoji", "🦊👍🏽", "1"),
        ("zod3 emoji", "🦊", "fox"),
        ("zod4 float64", -123456.789, "1"),
    ],
)
def test_ordinary_values_stay_legal(name, good, bad):
    assert allows(WRITTEN[name], {"v": good})
    assert not allows(WRITTEN[name], {"v": bad})


def text_like(pattern):
    return {"type": "string", "pattern": pattern}


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


ZOD_4_1_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
PYDANTIC_2_12_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


@pytest.mark.parametrize(
    ("schema", "example"),
    [
        (text_like(ZOD_4_1_EMAIL), "a.b+c@d-e.org"),
        ({"anyOf": [{"type": "number"}, text_like(PYDANTIC_2_12_DECIMAL)]}, 1.5),
        (text_like(r"^(?=.*[A-Z])(?=.*\d).{4,8}$"), "paSs1"),
        (text_like(r"^{a}[&[~]\<\0?$|^$"), "{a}&<"),
        ({"type": "string", "format": "colour", "uniqueItems": True, "deprecated": True}, "x"),
        ({"type": "array", "uniqueItems": False, "if": {"maxItems": 1}, "minContains": 2}, [1, 1]),
        ({"type": "array", "maxItems": 1, "uniqueItems": True, "not": False}, [1]),
        ({**closed(a={}), "required": ["a"], "dependentRequired": {"b": ["a"]}}, {"a": 1}),
        ({**closed(a={}, b={}), "minProperties": 0, "maxProperties": 2}, {"b": 1}),
        ({**closed(a={}, b={}), "minProperties": 1}, {"b": 1}),
        ({"properties": {"a": {"const": "\x01"}}, "unevaluatedProperties": False}, {"a": "\x01"}),
        ({"oneOf": [closed(a={}) | {"required": ["a"]}, closed(b={})]}, {"a": 1}),
        ({"oneOf": [{"const": 1}, {"const": True}, {"enum": [2, "a"]}]}, True),
        ({"oneOf": [{"properties": {"k": {"const": k}}} for k in "ab"]}, {"k": "b"}),
        ({"type": "integer", "minimum": 2**58 + 1, "maximum": 2**58 + 127 + 64}, 2**58 + 64),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**62),
        (closed(a={"type": "object", "$ref": "#"}), {"a": {"a": {}}}),
        (closed(a={"type": "object", "oneOf": [{"$ref": "#"}]}), {"a": {"a": {}}}),
        ({"$ref": "#/x/a~1b%20c", "x": {"a/b c": {"const": 3}}}, 3),
        ({"$id": "urn:a", "$ref": "#b", "$defs": {"c": {"$anchor": "b", "const": 3}}}, 3),
        ({"$ref": "b.json", "$defs": {"c": {"$id": "b.json", "const": 3}}}, 3),
        (
            {**DRAFT_4, "type": "array", "items": [{"type": "null"}], "additionalItems": False},
            [None],
        ),
        ({**DRAFT_4, "type": "integer", "maximum": 2, "exclusiveMaximum": True}, 1),
    ],
)
def test_what_can_be_enforced_is(schema, example):
    assert allows(schema, example)
    check_sentences(schema)


@pytest.mark.parametrize(
    ("bounds", "inside", "end"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, 0.25, 0),
        ({"exclusiveMinimum": 1, "exclusiveMaximum": 1.5}, 1.1, 1),
        ({"minimum": -1.5, "exclusiveMaximum": -1}, -1.1, -1),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 0.01}, 0.001, 0),
    ],
)
def test_a_narrow_range_excludes_its_end(bounds, inside, end):
    assert allows({"type": "number", **bounds}, inside)
    assert not allows({"type": "number", **bounds}, end)


def test_a_declared_name_cannot_return_in_another_spelling():
    schema = {"properties": {"a": {"type": "string"}}}
    assert allows(schema, b'{"a":"x","b":5}')
    assert not allows(schema, rb'{"a":"x","\u0061":5}')


@pytest.mark.parametrize(
    ("inner", "keyword", "example"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems", [1, 1]),
        ({"type": "array", "contains": {"const": 1}}, "contains", []),
        (text_like(r"^(?!\.)[a-z.]+$"), "pattern", "."),
        (text_like(r"(a)\1"), "pattern", "b"),
        (text_like(r"\bword"), "pattern", "b"),
        (text_like(r"^(a$|b)c"), "pattern", "b"),
        (text_like(r"(a"), "pattern", "b"),
        (text_like("[" * 100_000), "pattern", "b"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf", 1),
        ({"oneOf": [closed(a={}), closed(b={})]}, "oneOf", {}),
        ({"type": "object", "propertyNames": {"not": {"const": "a"}}}, "propertyNames", {"a": 1}),
        ({"type": "object", "minProperties": 2}, "minProperties", {}),
        ({"type": "object", "dependentRequired": {"a": ["b"]}}, "dependentRequired", {"a": 1}),
        ({"type": "object", "required": True}, "required", {}),
        (closed() | {"patternProperties": {"^(?!a)": {}}}, "patternProperties", {"b": 1}),
        ({"not": {"const": 1}}, "not", 1),
        ({"if": {"const": 1}, "then": False}, "if", 1),
        ({"type": "float"}, "type", 1.5),
        ({"const": 2**62 + 1}, "const", 1),
        ({"$ref": "#/$defs/absent"}, "$ref", 1),
    ],
)
def test_the_rest_is_refused_by_its_path_or_else_skipped(inner, keyword, example):
    schema = {"items": {"$ref": "#/$defs/Row"}, "$defs": {"Row": closed(**{"a/b": inner})}}
    path = f"schema: #/$defs/Row/properties/a~1b/{keyword} cannot be enforced"
    with pytest.raises(InvalidRequest, match=re.escape(path)):
        matcher_for(schema)
    assert allows(schema, [{"a/b": example}], strict=False)
    assert not allows(schema, [{"other": 1}], strict=False)


@pytest.mark.parametrize("name", SETS)
def test_a_set_needs_strict_to_be_false(name):
    with pytest.raises(InvalidRequest, match="#/properties/v/uniqueItems"):
        matcher_for(WRITTEN[name])
    assert allows(WRITTEN[name], {"v": []}, strict=False)


def test_unions_that_multiply_are_refused_by_their_work():
    levels = {f"n{i}": {"oneOf": [{"$ref": f"#/$defs/n{i + 1}"}] * 9} for i in range(7)}
    with pytest.raises(InvalidRequest, match="too many combinations"):
        matcher_for({"$ref": "#/$defs/n0", "$defs": levels | {"n7": {}}})


def test_a_large_tagged_union_is_not():
    options = {f"n{i}": closed(kind={"const": i}) for i in range(450)}
    schema = {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in options], "$defs": options}
    assert allows(schema, {"kind": 299})
    assert allows({"oneOf": [{"const": f"c{i}"} for i in range(2000)]}, "c1999")
