"""The real `openai` SDK against a real cluster."""

import json
import re
from pathlib import Path
from typing import Literal

import httpx
import jsonschema
import openai
import pydantic
import pytest

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.frontend.apis.shared.bodies import ChatBody
from paceline.router.frontend.formats.tokenizer import Tokenizer
from tests.support.clusters import bystander
from tests.support.features import CALL, THINK, TOOLS, WEATHER

HELLO = [{"role": "user", "content": "The sky is"}]
CHAT = {"model": "tiny", "messages": HELLO, "seed": 3}
OFFERED = [{"type": "function", "function": tool} for tool in TOOLS]
THINK_BRIEFLY = {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 6}


def test_create_and_stream_agree_with_grpc(sdk, cluster):
    options = {"max_tokens": 30, "n": 2, "top_p": 0.9, "frequency_penalty": 0.5, "stop": "ee"}
    request = {**CHAT, **options, "logprobs": True, "top_logprobs": 2}
    whole = sdk.chat.completions.create(**request, extra_body={"return_token_ids": True})
    with sdk.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    expected = cluster.client.generate(HELLO, temperature=None, seed=3, logprobs=2, **options)
    assert [choice.token_ids for choice in whole.choices] == [c.token_ids for c in expected.choices]
    for reply in (whole, streamed):
        assert (reply.seed, reply.usage.completion_tokens) == (3, expected.usage.completion_tokens)
        for choice, same in zip(reply.choices, expected.choices, strict=True):
            entries = choice.logprobs.content
            assert choice.message.content == same.text
            assert [each.logprob for each in entries] == [each.logprob for each in same.logprobs]
            assert {len(each.top_logprobs) for each in entries} == {2}


def test_logprob_bytes_spell_the_text(sdk):
    extra = {"structured_outputs": {"choice": ["é🦊 and"]}, "chat_template_kwargs": {}}
    (choice,) = sdk.chat.completions.create(**CHAT, logprobs=True, extra_body=extra).choices
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == "é🦊 and"


def test_parse_after_reasoning(sdk):
    class Inner(pydantic.BaseModel):
        colour: Literal["blue", "green"]

    class Answer(pydantic.BaseModel):
        sure: bool
        inner: Inner

    reply = sdk.chat.completions.parse(**CHAT, response_format=Answer, extra_body=THINK_BRIEFLY)
    message = reply.choices[0].message
    assert isinstance(message.parsed.inner, Inner)
    assert message.reasoning == message.reasoning_content != ""
    assert reply.usage.completion_tokens_details.reasoning_tokens == 6
    assert reply.metrics["speculative_decoding"]["num_accepted_draft_tokens"] > 0


def test_a_whole_tool_round_trip(sdk, cluster):
    named = {"type": "function", "function": {"name": "weather"}}
    request = {**CHAT, "tools": OFFERED, "tool_choice": named, "extra_body": THINK_BRIEFLY}
    (choice,) = sdk.chat.completions.create(**request).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)

    snapshot = {}
    for chunk in sdk.chat.completions.create(**request, stream=True):
        for delta in chunk.choices[0].delta.tool_calls or []:
            texts = delta.id, delta.function.name, delta.function.arguments
            old = snapshot.get(delta.index, [""] * 3)
            snapshot[delta.index] = [a + (b or "") for a, b in zip(old, texts, strict=True)]
    assert snapshot == {0: [call.id, "weather", call.function.arguments]}
    over_grpc = cluster.client.generate(
        HELLO,
        temperature=1,
        seed=3,
        tools=TOOLS,
        tool_name="weather",
        template_kwargs={"enable_thinking": True},
        thinking_token_budget=6,
    ).choices[0]
    assert over_grpc.reasoning == choice.message.reasoning
    assert over_grpc.tool_calls[0].arguments == call.function.arguments

    messages = [
        *HELLO,
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
    ]
    request |= {"messages": messages, "tool_choice": "auto", "max_tokens": 5}
    final = sdk.chat.completions.create(**request | {"extra_body": {"return_token_ids": True}})
    prompt = cluster.post("/detokenize", tokens=final.prompt_token_ids).json()["prompt"]
    assert '<tool_call>{"name": "weather", "arguments": {"city": ' in prompt
    assert prompt.endswith("<|role|>tool\nRain<|end|><|role|>assistant\n")


def prompt_of(cluster, **fields):
    response = cluster.post("/tokenize", **fields)
    assert response.status_code == 200, response.text
    return cluster.post("/detokenize", tokens=response.json()["tokens"]).json()["prompt"]


def test_a_final_message_is_continued(sdk, cluster):
    messages = [*HELLO, {"role": "assistant", "content": "blue and"}]
    text = prompt_of(cluster, messages=messages, continue_final_message=True)
    assert text.endswith("<|role|>assistant\nblue and")
    request = {**CHAT, "messages": messages, "max_tokens": 9, "temperature": 0}
    extra = {"continue_final_message": True, "return_token_ids": True}
    (choice,) = sdk.chat.completions.create(**request, extra_body=extra).choices
    for prompt, options in (text, {}), (messages, {"continue_final_message": True}):
        same = cluster.client.generate(prompt, max_tokens=9, **options)
        assert choice.token_ids == same.choices[0].token_ids


def test_nothing_in_a_history_blocks_the_next_turn(cluster):
    broken = ['{"a": "\\ud83c', [1], None, '{"a": "\\ud83c"}']
    calls = [{"type": "", "function": {"name": None, "arguments": each}} for each in broken]
    thinking = [{"type": "thinking", "thinking": "Hm.", "signature": ""}]
    messages = [
        {"role": "tool", "tool_call_id": "unknown", "content": []},
        {"role": "assistant", "content": None, "tool_calls": calls, "thinking_blocks": thinking},
        {"role": "assistant", "content": [*thinking, {"type": "text", "text": "So."}]},
    ]
    text = prompt_of(cluster, messages=messages)
    assert (text.count('"arguments": {}'), text.count('{"a": "\ufffd"}')) == (3, 1)
    assert "assistant\nSo.<|end|>" in text


def test_batched_prompts_are_scored_as_lm_eval_asks(sdk, cluster):
    prompts = [list(range(40, 80)), [7]]
    request = {"model": "tiny", "prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0}
    for max_tokens in (1, 0):
        reply = sdk.completions.create(**request, max_tokens=max_tokens, n=2)
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        assert reply.usage.total_tokens == 41 + 4 * max_tokens
        for prompt, choice in zip(prompts, reply.choices[1::2], strict=True):
            same = cluster.client.generate(prompt, max_tokens=1, logprobs=1, prompt_logprobs=1)
            entries = [*same.prompt_logprobs, *same.choices[0].logprobs[:max_tokens]]
            assert choice.logprobs.token_logprobs == [None, *(each.logprob for each in entries)]
            best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
            assert best == [each.top_logprobs[0] for each in entries]


def test_a_streamed_completion_joins_to_the_whole(sdk):
    request = {"model": "tiny", "prompt": ["The sky", "One two"], "echo": True, "seed": 1}
    whole, texts = sdk.completions.create(**request), ["", ""]
    usage = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = sdk.completions.create(**request, stream=True, stream_options=usage)
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]
    assert texts[1].startswith("One two")
    assert last.choices == []
    assert chunks[-1].usage.total_tokens == last.usage.total_tokens == whole.usage.total_tokens


def test_requests_as_people_really_send_them(cluster):
    plain = {"messages": [{"role": "system", "content": "a\nb"}], "max_tokens": 9, "seed": 0}
    parts = [{"type": "text", "text": "a", "cache_control": {}}, {"type": "text", "text": "b"}]
    real = {
        **dict.fromkeys(["stop", "tools", "tool_choice", "n", "response_format", "stream", "x"]),
        "messages": [{"role": "developer", "content": parts, "name": None, "annotations": []}],
        "max_completion_tokens": 9,
        "seed": 0,
        "top_k": -1,
        "temperature": "1",
        "logit_bias": {"5": 0},
        "user": "me",
        "metadata": {"a": "b"},
        "best_of": 1,
        "use_beam_search": False,
    }
    content = b"\xef\xbb\xbf" + json.dumps(real).encode()
    url, headers = f"{cluster.url}/v1/chat/completions", {"x-request-id": "mine"}
    response = httpx.post(url, content=content, headers=headers, trust_env=False)
    assert (
        response.json()["choices"]
        == cluster.post("/v1/chat/completions", **plain).json()["choices"]
    )
    assert (response.json()["id"], response.headers["x-request-id"]) == ("chatcmpl-mine", "mine")


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
REFUSED = [
    ({"enable_thinking": False}, "enable_thinking is not supported; use chat_template_kwargs"),
    ({"messages": [{"role": "user", "contnet": "Hi"}]}, "contnet is not supported"),
    ({"messages": [None] * 200_000}, "messages has 200000 entries"),
    ({"response_format": {"type": "json_schema", "json_schema": {"type": "array"}}}, "schema"),
    ({"best_of": 2}, "best_of is not supported"),
    ({"temprature": 0.5}, "temprature is not supported; did you mean temperature"),
    ({"guided_json": {"type": "object"}}, "use structured_outputs.json"),
    ({"prompt_logprobs": 1, "stream": True}, "cannot be streamed"),
    ({"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
    (
        {"structured_outputs": {"structural_tag": {"format": {}}}},
        "structural_tag must have triggers",
    ),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "'image_url' is not supported"),
    ({"response_format": {"type": "json_schema"}}, "json_schema is missing"),
    ({"temperature": 1e39}, "temperature is inf"),
    ({"seed": 2**63}, "seed is out of range"),
    ({"max_tokens": -1}, "max_tokens is out of range"),
    ({"max_tokens": 999, "stream": True}, "context holds 400"),
    (
        {"structured_outputs": {"choice": ["a"]}, "min_tokens": 9, "logit_bias": {"385": -99}},
        "no token is legal",
    ),
]


def test_what_cannot_be_honoured_is_refused_by_name(sdk, cluster, plain):
    with bystander(cluster, plain):
        for fields, message in REFUSED:
            with pytest.raises(openai.BadRequestError, match=message):
                sdk.chat.completions.create(**CHAT, extra_body=fields)
        with pytest.raises(openai.APIError, match="no token is legal"):
            list(sdk.chat.completions.create(**CHAT, stream=True, extra_body=REFUSED[-1][0]))
        with pytest.raises(openai.NotFoundError, match="'tiny' is"):
            sdk.chat.completions.create(**CHAT | {"model": "other"})
        bodies = {b"": 400, b"[]": 400, b"\xff": 400, b'{"a": "\\ud800"}': 400, b"[" * 9999: 400}
        for body, status in {**bodies, b" " * (65 << 20): 413}.items():
            response = httpx.post(f"{cluster.url}/v1/completions", content=body, trust_env=False)
            assert (response.status_code, "error" in response.json()) == (status, True)
        assert cluster.get("/v1/embeddings").json()["error"]["code"] == "no_such_route"


def test_the_small_routes(sdk, cluster, granite):
    assert [model.id for model in sdk.models.list()] == [sdk.models.retrieve("tiny").id] == ["tiny"]
    assert cluster.get("/version").json()["version"] == cluster.client.server_info().version
    assert cluster.get("/tokenizer_info").json()["eos_token"] == "<|end|>"
    tokens = cluster.post("/tokenize", prompt="é sky<|end|>").json()["tokens"]
    assert tokens == Tokenizer(granite).encode("é sky<|end|>")
    assert cluster.post("/detokenize", tokens=tokens).json() == {"prompt": "é sky<|end|>"}
    usage = cluster.client.generate(HELLO, max_tokens=1).usage
    assert cluster.post("/tokenize", messages=HELLO).json()["count"] == usage.prompt_tokens


def test_a_salt_keeps_prefixes_apart(sdk):
    def cached(salt):
        request = {"model": "tiny", "prompt": [33] * 40, "extra_body": {"cache_salt": salt}}
        return sdk.completions.create(**request).usage.prompt_tokens_details.cached_tokens

    assert list(map(cached, ["a", "a", "b", None, "b"])) == [0, 32, 0, 0, 32]


def test_an_overflow_has_openais_code_and_words(sdk):
    long = [{"role": "user", "content": "7 " * 999}]
    for fields in ({"messages": long}, {"max_tokens": 1_000_000, "stream": True}):
        with pytest.raises(openai.BadRequestError) as refusal:
            sdk.chat.completions.create(**CHAT | fields)
        assert refusal.value.code == "context_length_exceeded"
        assert "This model's maximum context length is 400 tokens. However" in refusal.value.message


def test_prompt_logprobs_have_vllms_shape(cluster):
    asked = {"prompt_logprobs": 2, "max_tokens": 1, "return_token_ids": True}
    chat = cluster.post("/v1/chat/completions", messages=HELLO, **asked).json()
    prompt = chat["prompt_token_ids"]
    echoed = cluster.post("/v1/completions", prompt=prompt, echo=True, logprobs=5, **asked)
    (choice,) = echoed.json()["choices"]
    assert choice["prompt_logprobs"] == chat["prompt_logprobs"]
    first, *positions = chat["prompt_logprobs"]
    expected = cluster.client.generate(prompt, max_tokens=1, prompt_logprobs=2).prompt_logprobs
    assert first is None
    for position, same in zip(positions, expected, strict=True):
        assert position.keys() == set(map(str, [same.token_id, *same.top_ids]))
        assert position[str(same.token_id)]["logprob"] == same.logprob
        assert [position[str(token)]["rank"] for token in same.top_ids] == [1, 2]
    spelled = [each[str(t)]["decoded_token"] for each, t in zip(positions, prompt[1:], strict=True)]
    assert spelled == choice["logprobs"]["tokens"][1:-1]


def test_every_field_of_the_sampling_manual_is_taken(cluster):
    manual = (Path(__file__).parents[2] / "docs/generation.md").read_text()
    named = set(re.findall(r"`(\w+)`", manual)) & set(GenerateRequest.DESCRIPTOR.fields_by_name)
    assert {"regex", "require_tool_call"} < named <= set(ChatBody.model_fields)

    def tokens(**fields):
        asked = {"max_tokens": 9, "return_token_ids": True, "vllm_xargs": {}, **fields}
        return cluster.post("/v1/chat/completions", **CHAT, **asked).json()["choices"][0][
            "token_ids"
        ]

    for own, shape, value in [
        ("regex", "regex", "[ab]{9}"),
        ("choice", "choice", ["one", "two"]),
        ("grammar", "grammar", 'root ::= "yes" | "no"'),
        ("json_schema", "json", WEATHER),
        ("json_object", "json_object", True),
    ]:
        assert tokens(**{own: value}) == tokens(structured_outputs={shape: value}) != tokens()
    assert tokens(require_tool_call=True)[0] in (THINK, CALL)
    assert set(tokens(allowed_token_ids=[40, 41])) <= {40, 41}
    cut = cluster.post("/v1/completions", prompt=[5] * 999, truncate_prompt_tokens=-1).json()
    assert cut["usage"]["prompt_tokens"] == 400 - 16


def said(cluster, **fields):
    usual = CHAT | {"max_tokens": 40, "grammar_from_first_token": True}
    response = cluster.post("/v1/chat/completions", **usual | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]


def test_gateways_ways_to_ask_for_reasoning(cluster):
    usual = said(cluster, **THINK_BRIEFLY)
    assert usual["reasoning"]
    assert said(cluster, reasoning={"enabled": True, "max_tokens": 6}, vllm_xargs={"a": 1}) == usual
    assert said(cluster, thinking={"type": "enabled", "budget_tokens": 6}) == usual
    for hidden in {"include_reasoning": False}, {"reasoning": {"exclude": True}}:
        assert said(cluster, **THINK_BRIEFLY, **hidden) == {
            "role": "assistant",
            "content": usual["content"],
        }
    fields = {"stream": True, "max_tokens": 2, "usage": {"include": True}}
    assert '"total_tokens"' in cluster.post("/v1/chat/completions", **CHAT, **fields).text


def test_vllms_white_space_options_and_structural_tag(cluster):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    schema["type"] = "object"
    (space,) = cluster.post("/tokenize", prompt=" ").json()["tokens"][-1:]
    for option, expected in [
        ({"disable_any_whitespace": True}, r'\{"a":1\}'),
        ({"whitespace_pattern": " "}, r'\{ "a" ?: 1 \}'),
    ]:
        shape = {"structured_outputs": {"json": schema, **option}, "logit_bias": {space: 99}}
        assert re.fullmatch(expected, said(cluster, **shape)["content"])
    (mark,) = cluster.post("/tokenize", prompt="@").json()["tokens"][-1:]
    tag = {
        "structures": [{"begin": "@call", "schema": {"const": 1}, "end": ";"}],
        "triggers": ["@"],
    }
    for shape in (
        {"response_format": {"type": "structural_tag", **tag}},
        {"structured_outputs": {"structural_tag": json.dumps(tag)}},
    ):
        assert re.match(
            r"(@call\s*1\s*;){2}", said(cluster, **shape, logit_bias={mark: 99})["content"]
        )


def test_bad_words_are_never_said(cluster):
    (mark,) = cluster.post("/tokenize", prompt="@").json()["tokens"][-1:]
    favoured = {"logit_bias": {mark: 99}, "max_tokens": 7, "ignore_eos": True}
    assert said(cluster, **favoured)["content"] == "@" * 7
    assert "@" not in said(cluster, **favoured, bad_words=["@"])["content"]
    assert re.fullmatch("@@[^@]+@@[^@]+@", said(cluster, **favoured, bad_words=["@@@"])["content"])


def test_a_picture_is_refused_only_as_a_plain_question(cluster):
    picture = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    asks, call = {"role": "user", "content": picture}, {"function": {"name": "now"}}
    called = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
    for messages in (
        [asks, *HELLO],
        [*called, {"role": "tool", "content": picture}],
        [*called, {"role": "tool", "content": "Done"}, asks],
    ):
        assert "omitted: this model reads only text" in prompt_of(cluster, messages=messages)
    for last, cause in (asks, "image_url"), ({"role": "user", "content": None}, "no content"):
        refused = cluster.post("/v1/chat/completions", messages=[last])
        assert (refused.status_code, cause in refused.text) == (400, True)
