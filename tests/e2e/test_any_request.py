"""Requests drawn over every field of every API: each is served or refused, and harms nobody."""

import json
from contextlib import contextmanager

import grpc
import httpx
import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.inference_pb2_grpc import InferenceStub
from paceline.router.frontend.apis.openai import bodies
from paceline.router.frontend.apis.shared.bodies import ChatBody
from tests.support.clusters import bystander
from tests.support.features import SCHEMA, TOOLS

MANY = settings(max_examples=250, suppress_health_check=list(HealthCheck))
WORDS = ["user", "tool", "auto", "required", "none", "weather", "a+", "{}", "<|end|>", "<think>"]
TEXT = st.sampled_from([*WORDS, json.dumps(SCHEMA), 'start: "a"']) | st.text(max_size=8)
FLOATS = st.sampled_from([0, 0.5, 1, 2]) | st.floats(width=32)
KEYS = [*SCHEMA, "role", "content", "function", "name", "json", "regex", "json_schema", "$ref", "9"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.integers() | FLOATS | TEXT,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
    ),
    max_leaves=5,
)


def some_of(fields):
    """One to three fields, so that most requests get past the first check."""
    names = st.lists(st.sampled_from(sorted(fields)), min_size=1, max_size=3, unique=True)
    return names.flatmap(lambda chosen: st.fixed_dictionaries({n: fields[n] for n in chosen}))


def value_of(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        return st.dictionaries(*map(value_of, field.message_type.fields), max_size=3)
    one = {
        FieldDescriptor.CPPTYPE_BOOL: st.booleans(),
        FieldDescriptor.CPPTYPE_FLOAT: FLOATS,
        FieldDescriptor.CPPTYPE_STRING: TEXT.map(str.encode),
        FieldDescriptor.CPPTYPE_INT32: st.sampled_from([-(2**31), -1, 0, 3, 2**31 - 1]),
        FieldDescriptor.CPPTYPE_INT64: st.integers(-(2**63), 2**63 - 1),
    }.get(field.cpp_type, st.sampled_from([0, 1, 2, 5, 388, 389, 2**31 - 1]))
    if field.message_type:
        one = fields_of(field.message_type)
    return st.lists(one, max_size=3) if field.is_repeated else one


def fields_of(descriptor):
    return some_of({field.name: value_of(field) for field in descriptor.fields})


@pytest.fixture(autouse=True)
def _bystanders(cluster, plain):
    with bystander(cluster, plain):
        yield


@contextmanager
def served_or_refused():
    refusals = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION
    try:
        yield
    except grpc.RpcError as error:
        if error.code() not in refusals:
            raise


@MANY
@given(fields_of(GenerateRequest.DESCRIPTOR))
def test_paceline_v1(channel, fields):
    request = GenerateRequest(chat={"messages": [{"role": "user"}]}, max_tokens=5)
    request.MergeFrom(GenerateRequest(**fields))
    with served_or_refused():
        assert InferenceStub(channel).Generate(request, timeout=60).choices


@MANY
@given(
    fields_of(vllm.SamplingParams.DESCRIPTOR),
    st.just({}) | fields_of(vllm.GenerateRequest.DESCRIPTOR),
)
def test_vllm_engine(stub, sampling, fields):
    request = vllm.GenerateRequest(text="Hi", sampling_params={"max_tokens": 5, **sampling})
    request.MergeFrom(vllm.GenerateRequest(**fields))
    with served_or_refused():
        assert list(stub.Generate(request, timeout=60))[-1].complete.finish_reason


CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
ODD_TOOL = JSON.map(
    lambda schema: [{"function": {"name": "f", "parameters": {"properties": schema}}}]
)
OFFER = st.fixed_dictionaries(
    {"tools": st.just([{"function": tool} for tool in TOOLS]) | ODD_TOOL, "tool_choice": TEXT}
)


@pytest.mark.parametrize(
    ("path", "kind", "base"),
    [
        ("/v1/chat/completions", ChatBody, CHAT),
        ("/v1/completions", bodies.CompletionBody, {"prompt": "Hi", "max_tokens": 5}),
        ("/tokenize", bodies.TokenizeBody, {}),
        ("/detokenize", bodies.DetokenizeBody, {}),
    ],
)
def test_http(cluster, path, kind, base):
    statuses = []

    @MANY
    @given(some_of(dict.fromkeys(kind.model_fields, JSON)) | OFFER, st.booleans())
    def send(fields, stream):
        body = {**base, **({"stream": stream} if base else {}), **fields}
        response = http.post(path, content=json.dumps(body))
        statuses.append(response.status_code)
        if response.status_code != 200:
            assert response.status_code in (400, 404)
            assert response.json()["error"]["message"]
        elif "event-stream" in response.headers["content-type"]:
            assert response.text.endswith("data: [DONE]\n\n")

    with httpx.Client(base_url=cluster.url, trust_env=False, timeout=60) as http:
        send()
    assert {200, 400} <= set(statuses)
