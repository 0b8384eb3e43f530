"""Structured output on a real cluster, and grammars that must not get in."""

import json
import re

import grpc
import jsonschema
import pytest

from paceline.cluster.client import PacelineError
from paceline.proto.inference_pb2 import FINISH_REASON_STOP
from paceline.proto.model.grammars import CACHED_GRAMMARS
from tests.support.clusters import bystander
from tests.support.features import END_THINK, SCHEMA, THINK

CLOSED = [THINK, END_THINK]
SLOW_GBNF = "root ::= r0\n" + "".join(f"r{i}::=r{i + 1}\n" for i in range(8000)) + 'r8000 ::= "a"'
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
    for grammar in ('start: ("x" | "y") "!"', 'root ::= [xy] "!"'):
        assert set(texts(cluster, grammar=grammar)[0]) == {"x!", "y!"}


def test_a_grammar_that_left_the_cache_still_works(cluster):
    for number in [*range(CACHED_GRAMMARS + 5), 0]:
        assert cluster.client.generate(CLOSED, regex=f"n{number}").choices[0].text == f"n{number}"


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
        ({"grammar": SLOW_GBNF}, "grammar does not compile: it (took more than|is nested)"),
    ]
    with bystander(cluster, plain):
        for options, message in bad:
            with pytest.raises(PacelineError, match=message) as refusal:
                cluster.client.generate(CLOSED, **options)
            assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT
        with pytest.raises(PacelineError, match="no token is legal"):
            cluster.client.generate(CLOSED, choice=["a"], min_tokens=5)
    assert cluster.client.generate(CLOSED, regex="after").choices[0].text == "after"
