"""Structured output on a real cluster, and grammars that must not get in."""

import json
import re

import grpc
import jsonschema
import openai
import pytest

from paceline.cluster.client import PacelineError
from paceline.proto.inference_pb2 import FINISH_REASON_STOP
from tests.support.clusters import bystander
from tests.support.features import END_THINK, SCHEMA, THINK

CLOSED = [THINK, END_THINK]
SLOW_GBNF = "root ::= r0\n" + "".join(f"r{i}::=r{i + 1}\n" for i in range(8000)) + 'r8000 ::= "a"'
AMBIGUOUS = 'start: e\ne: e e | e e e | "a"'
CHAIN = "start: r0\n" + "".join(f'r{i}: r{i + 1} "a"\n' for i in range(6000)) + 'r6000: "b"'


def texts(cluster, **options):
    reply = cluster.client.generate(CLOSED, temperature=1, seed=0, n=8, **options)
    assert {choice.finish_reason for choice in reply.choices} == {FINISH_REASON_STOP}
    return [choice.text for choice in reply.choices], reply.usage


def test_each_kind_of_structured_output(cluster):
    replies, usage = texts(cluster, json_schema=SCHEMA, ignore_eos=True)
    for text in replies:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert usage.accepted_draft_tokens > 8
    assert all(re.fullmatch(r"\d{3}-[a-f]", t) for t in texts(cluster, regex=r"[0-9]{3}-[a-f]")[0])
    assert set(texts(cluster, choice=["é🦊", 'say "no"'])[0]) == {"é🦊", 'say "no"'}
    assert set(texts(cluster, choice=["", "a"])[0]) <= {"", "a"}
    for grammar in ('start: ("x" | "y") "!"', 'root ::= [xy] "!"'):
        assert set(texts(cluster, grammar=grammar)[0]) == {"x!", "y!"}


def test_strict_false_skips_what_cannot_be_enforced(cluster, sdk):
    schema = {"type": "array", "items": {"const": 1}, "uniqueItems": True, "maxItems": 2}
    schema |= {"minItems": 2}
    replies, _ = texts(cluster, json_schema=schema, strict_schema=False)
    assert all(json.loads(text) == [1, 1] for text in replies)

    def ask(**strict):
        asked = {"type": "json_schema", "json_schema": {"name": "r", "schema": schema, **strict}}
        extra = {"response_format": asked}
        return sdk.completions.create(model="tiny", prompt=CLOSED, max_tokens=200, extra_body=extra)

    assert json.loads(ask(strict=False).choices[0].text) == [1, 1]
    for strict in ({}, {"strict": True}):
        with pytest.raises(openai.BadRequestError, match="#/uniqueItems cannot be enforced"):
            ask(**strict)


def test_bad_grammars_are_refused_by_name_and_nobody_else_notices(cluster, plain):
    bad = [
        ({"json_schema": "{"}, "json_schema is not valid"),
        ({"json_schema": "[" * 9000}, "json_schema is not valid"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"regex": "("}, "regex does not compile"),
        ({"regex": r"[^\s\S]"}, "regex does not compile"),
        ({"regex": "a" * 200_000}, "regex must have 1 to 131072"),
        ({"choice": []}, "choice must have"),
        ({"grammar": "start: missing"}, "grammar does not compile: .*missing"),
        ({"grammar": 'start: x\nx[stop="b"]: /a+/'}, "rollback"),
        ({"grammar": CHAIN}, "grammar does not compile: .* nested too deeply"),
        ({"grammar": SLOW_GBNF}, "grammar does not compile: it has 8002 GBNF rules"),
    ]
    with bystander(cluster, plain):
        for options, message in bad:
            with pytest.raises(PacelineError, match=message) as refusal:
                cluster.client.generate(CLOSED, **options)
            assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT
        with pytest.raises(PacelineError, match="no token is legal"):
            cluster.client.generate(CLOSED, choice=["a"], min_tokens=5)
        with pytest.raises(PacelineError, match="too ambiguous"):
            cluster.client.generate(CLOSED, grammar=AMBIGUOUS, min_tokens=300, max_tokens=300)
    assert cluster.client.generate(CLOSED, regex="after").choices[0].text == "after"
