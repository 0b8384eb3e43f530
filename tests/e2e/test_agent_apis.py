"""Responses and Messages through their real SDKs, held to chats and to gRPC."""

import json
import shutil

import anthropic
import httpx
import jsonschema
import openai
import pytest

from paceline.cluster.client import Client
from paceline.router.frontend.apis.shared.placeholders import placeholder
from paceline.router.frontend.formats.tokenizer import Tokenizer
from tests.support.clusters import running_cluster
from tests.support.features import SCHEMA, THINK, WEATHER

# It shows all that it is given, so that no slip in a translation can hide.
TEMPLATE = (
    "{% if tools %}<|role|>{{ tools | tojson }}{% endif %}{{ reasoning_effort }}"
    "{% for m in messages %}<|role|>{{ m.role }} {{ m.tool_call_id }} {{ m.reasoning }}\n"
    "{{ m.content }}{% for call in m.tool_calls %}<tool_call>{{ call | tojson }}</tool_call>"
    "{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant\n{% endif %}"
    "{% if enable_thinking %}<think>{% endif %}"
)
KEY, SYSTEM = "the-key", "Be brief."
HELLO = [{"role": "user", "content": "The sky is"}]
TOOL = {"name": "weather", "description": "A forecast.", "strict": True}
FUNCTION = {**TOOL, "parameters": WEATHER}
EXTRA = {"seed": 3, "return_token_ids": True, "max_drafts": 2, "priority": 1}
BUDGET = {"thinking_token_budget": 6}
UNTHINKING = {**EXTRA, "logit_bias": {THINK: -100}}
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


@pytest.fixture(scope="module")
def server(granite, tmp_path_factory):
    folder = shutil.copytree(granite, tmp_path_factory.mktemp("agents") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text('{"top_k": 5}')
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "max_position_embeddings": 1024}))
    flags = {"served_model_name": "tiny", "api_key": KEY, "generation_config": "auto"}
    with running_cluster(folder, ranks=1, threads=1, **flags) as running:
        running.tokenizer = Tokenizer(folder)
        yield running


@pytest.fixture(scope="module")
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def post(server):
    headers = {"authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60) as http:
        yield lambda path, **body: http.post(path, json=body)


def events_of(response):
    named = [each.split("\ndata: ") for each in response.text.split("\n\n")[:-1]]
    events = [json.loads(data) for _, data in named]
    assert [name for name, _ in named] == [f"event: {each['type']}" for each in events]
    return events


# Each loop thinks and calls a tool, reads its result, and thinks and answers in JSON.
# It yields each turn's prompt and tokens.


def chat_loop(gpt, result="Rain"):
    asked = {"model": "tiny", "reasoning_effort": "low", "extra_body": EXTRA | BUDGET}
    history = [{"role": "system", "content": SYSTEM}, *HELLO]
    tools = [{"type": "function", "function": FUNCTION}]
    choice = {"type": "function", "function": {"name": "weather"}}
    reply = gpt.chat.completions.create(**asked, messages=history, tools=tools, tool_choice=choice)
    yield reply.prompt_token_ids, reply.choices[0].token_ids
    message = reply.choices[0].message
    history += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id}]
    history[-1]["content"] = result
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    reply = gpt.chat.completions.create(**asked, messages=history, response_format=shape)
    yield reply.prompt_token_ids, reply.choices[0].token_ids


def responses_loop(gpt, stream, result="Rain", **extra):
    def send(**asked):
        asked |= {"model": "tiny", "instructions": SYSTEM, "reasoning": {"effort": "low"}}
        asked["extra_body"] = EXTRA | BUDGET | extra
        if not stream:
            return gpt.responses.create(**asked)
        with gpt.responses.stream(**asked) as events:
            return events.get_final_response()

    choice = {"type": "function", "name": "weather"}
    reply = send(input=HELLO, tools=[{"type": "function", **FUNCTION}], tool_choice=choice)
    yield reply.prompt_token_ids, reply.token_ids
    _, call = reply.output
    jsonschema.validate(json.loads(call.arguments), WEATHER)
    output = {"type": "function_call_output", "call_id": call.call_id, "output": result}
    shape = {"type": "json_schema", "name": "answer", "schema": SCHEMA}
    reply = send(input=[*HELLO, *reply.output, output], text={"format": shape})
    jsonschema.validate(json.loads(reply.output_text), SCHEMA)
    assert (reply.seed, reply.usage.output_tokens_details.reasoning_tokens) == (3, 6)
    yield reply.prompt_token_ids, reply.token_ids


def messages_loop(claude, stream, result="Rain", **extra):
    def send(shape=None, **asked):
        asked |= {"model": "tiny", "system": SYSTEM, "max_tokens": 20_000}
        asked["thinking"] = {"type": "enabled", "budget_tokens": 6}
        asked["output_config"] = {"effort": "low", "format": shape}
        asked["extra_body"] = EXTRA | extra
        if not stream:
            reply = claude.messages.create(**asked)
            return reply, reply.token_ids
        with claude.messages.stream(**asked) as events:
            (ending,) = (each for each in events if each.type == "message_delta")
            assert not hasattr(events.get_final_message(), "token_ids")
            return events.get_final_message(), ending.token_ids

    tools, choice = [{**TOOL, "input_schema": WEATHER}], {"type": "tool", "name": "weather"}
    reply, tokens = send(messages=HELLO, tools=tools, tool_choice=choice)
    yield reply.prompt_token_ids, tokens
    thinking, call = reply.content
    assert (reply.stop_reason, bool(thinking.signature)) == ("tool_use", True)
    jsonschema.validate(call.input, WEATHER)
    output = {"type": "tool_result", "tool_use_id": call.id, "content": result}
    history = [
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [output]},
    ]
    reply, tokens = send({"type": "json_schema", "schema": SCHEMA}, messages=[*HELLO, *history])
    jsonschema.validate(json.loads(reply.content[1].text), SCHEMA)
    assert (reply.seed, reply.stop_reason) == (3, "end_turn")
    yield reply.prompt_token_ids, tokens


def grpc_loop(server):
    asked = {"seed": 3, "template_kwargs": {"reasoning_effort": "low", "enable_thinking": True}}
    history = [{"role": "system", "content": SYSTEM}, *HELLO]
    with Client(server.address, api_key=KEY) as client:
        reply = client.generate(history, tools=[FUNCTION], tool_name="weather", **asked, **BUDGET)
        (choice,) = reply.choices
        yield reply.usage.prompt_tokens, list(choice.token_ids)
        (call,) = choice.tool_calls
        calls = [{"id": call.id, "name": call.name, "arguments": call.arguments}]
        history.append({"role": "assistant", "reasoning": choice.reasoning, "tool_calls": calls})
        history.append({"role": "tool", "tool_call_id": call.id, "content": "Rain"})
        reply = client.generate(history, json_schema=SCHEMA, **asked, **BUDGET)
        yield reply.usage.prompt_tokens, list(reply.choices[0].token_ids)


def test_a_tool_loop_has_the_same_tokens_on_every_api(server, gpt, claude):
    expected = list(chat_loop(gpt))
    assert list(grpc_loop(server)) == [(len(prompt), tokens) for prompt, tokens in expected]
    for stream in (False, True):
        assert list(responses_loop(gpt, stream)) == expected
        assert list(messages_loop(claude, stream)) == expected


def test_that_comparison_sees_a_changed_result_and_a_lost_default(gpt, claude):
    first, second = chat_loop(gpt)
    for loop, client in ((responses_loop, gpt), (messages_loop, claude)):
        same, other = loop(client, False, result="Rain ")
        assert (same == first, other == second) == (True, False)
        prompt, tokens = next(loop(client, False, top_k=0))  # the checkpoint's is 5
        assert (prompt == first[0], tokens == first[1]) == (True, False)


def test_responses_events_are_ordered_numbered_and_of_the_sdks_types(post):
    asked = {"input": "Hi", "reasoning": {"effort": "low"}, "max_output_tokens": 20, "seed": 1}
    events = events_of(post(RESPONSES, **asked, **BUDGET, ignore_eos=True, stream=True))
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    kinds = [each["type"].removeprefix("response.") for each in events]

    def item(text):
        added, done = ["output_item.added", "content_part.added"], "content_part.done"
        return [*added, f"{text}.done", done, "output_item.done"]

    order = ["created", "in_progress", *item("reasoning_text"), *item("output_text"), "incomplete"]
    assert [kind for kind in kinds if not kind.endswith(".delta")] == order
    last = openai.types.responses.Response.model_validate(events[-1]["response"])
    deltas = [each["delta"] for each in events if each["type"] == "response.output_text.delta"]
    assert "".join(deltas) == last.output_text
    assert last.incomplete_details.reason == "max_output_tokens"
    assert [each.status for each in last.output] == ["completed", "incomplete"]


def test_a_request_shaped_as_codexs(server, post):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /x/"}
    tools = [
        {"type": "web_search", "external_web_access": False},
        {"type": "custom", "name": "patch", "description": "Edits.", "format": grammar},
        {"type": "namespace", "name": "sky", "tools": [{"type": "function", **FUNCTION}]},
    ]
    developer = {"role": "developer", "content": [{"type": "input_text", "text": "Later."}]}
    asked = {**EXTRA, "tools": tools, "store": False, "include": ["reasoning.encrypted_content"]}
    asked |= {"prompt_cache_key": "a", "client_metadata": {"a": "b"}, "stream": True}
    asked |= {"reasoning": {"summary": "auto"}, "text": {"verbosity": "low"}}
    (quote,) = server.tokenizer.encode('"', add_bos=False)

    def call(**choice):
        more = {"input": [*HELLO, developer], "tool_choice": choice, "logit_bias": {quote: 9}}
        events = events_of(post(RESPONSES, **asked, **more))
        assert [tool["type"] for tool in events[-1]["response"]["tools"]] == ["custom", "namespace"]
        (item,) = (each["item"] for each in events if each["type"] == "response.output_item.done")
        return item

    member = call(type="function", name="weather", namespace="sky")
    assert (member["namespace"], member["name"]) == ("sky", "weather")
    custom = call(type="custom", name="patch")
    assert (custom["type"], custom["status"]) == ("custom_tool_call", "completed")
    assert '"input"' not in custom["input"]

    output = {"type": "custom_tool_call_output", "call_id": "c", "output": [{"text": "Done"}]}
    history = [*HELLO, developer, member, {**custom, "input": "x"}, output]
    reply = post(RESPONSES, **asked | {"stream": False}, input=history, max_output_tokens=1).json()
    prompt = server.tokenizer.decode(reply["prompt_token_ids"], False)
    shown = ["start: /x/", "The sky is", "Later.", '"sky__weather"', '{"input": "x"}', "Done"]
    assert sorted(shown, key=prompt.rindex) == shown
    assert ("web_search" in prompt, prompt.count("assistant")) == (False, 2)


def test_a_request_shaped_as_claude_codes_keeps_its_cache(server, post, claude):
    def ask(number):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}
        rules = {"type": "text", "text": "Be brief. " * 9, "cache_control": {"type": "ephemeral"}}
        history = [*HELLO, {"role": "system", "content": [{"type": "text", "text": "Later."}]}]
        return {"model": "tiny", "system": [header, rules], "messages": history}

    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    more = {**EXTRA, "context_management": edits, "metadata": {"user_id": "a"}, "max_tokens": 2}
    first, second, salted = (
        post(f"{MESSAGES}?beta=true", **ask(number), **more, cache_salt=salt).json()
        for number, salt in enumerate("aab")
    )
    anthropic.types.Message.model_validate(first)
    count = claude.beta.messages.count_tokens(**ask(9)).input_tokens
    assert count == len(first["prompt_token_ids"]) == first["usage"]["input_tokens"]
    cached = second["usage"]["cache_read_input_tokens"]
    assert count - 16 <= cached == count - second["usage"]["input_tokens"]
    assert salted["usage"]["cache_read_input_tokens"] == 0
    prompt = server.tokenizer.decode(first["prompt_token_ids"], False)
    assert "billing" not in prompt
    assert prompt.index("The sky is") < prompt.index("Later.")
    history = [*HELLO, {"role": "system", "content": "Later."}]
    same = post(RESPONSES, instructions="Be brief. " * 9, input=history, cache_salt="a", seed=1)
    assert same.json()["usage"]["input_tokens_details"]["cached_tokens"] == cached


def test_messages_stop_continue_and_clamp(server, post):
    stopped = post(
        MESSAGES, messages=HELLO, regex="one two", stop_sequences=[" t"], **UNTHINKING
    ).json()
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", " t")
    assert stopped["content"] == [{"type": "text", "text": "one"}]
    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    reply = post(MESSAGES, messages=begun, max_tokens=1, **EXTRA).json()
    assert server.tokenizer.decode(reply["prompt_token_ids"], False).endswith("\nIt is")
    long = [{"role": "user", "content": "é" * 490}]
    reply = post(MESSAGES, messages=long, max_tokens=32_000, ignore_eos=True, **EXTRA).json()
    assert len(reply["prompt_token_ids"] + reply["token_ids"]) == 1024
    assert reply["stop_reason"] == "model_context_window_exceeded"
    assert post(MESSAGES, messages=long, max_tokens=999, clamp_max_tokens=False).status_code == 400


def test_agents_go_on_after_an_image_in_a_tool_result(server, post):
    source = {"type": "base64", "media_type": "image/png", "data": "iVBORw0K" * 9999}
    result = {"type": "tool_result", "tool_use_id": "c"}
    claude_codes = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "Read"}]},
        *says(result | {"content": [{"type": "image", "source": source}]}),
    ]
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{source['data']}"}
    codexs = [
        {"type": "function_call", "call_id": "c", "name": "Read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [image | {"detail": "high"}]},
    ]
    for later in ([], [{"role": "assistant", "content": "I cannot see it."}, *HELLO]):
        message = post(MESSAGES, messages=[*HELLO, *claude_codes, *later], max_tokens=1, **EXTRA)
        response = post(RESPONSES, input=[*HELLO, *codexs, *later], max_output_tokens=1, **EXTRA)
        prompt = message.json()["prompt_token_ids"]
        assert prompt == response.json()["prompt_token_ids"]
        assert placeholder("image") in server.tokenizer.decode(prompt, False)


def test_a_responses_logprobs_are_a_chats(gpt):
    asked = {"model": "tiny", "top_logprobs": 2, "extra_body": UNTHINKING | {"regex": "[a-z]{12}"}}
    chat = gpt.chat.completions.create(**asked, messages=HELLO, logprobs=True)
    response = gpt.responses.create(**asked, input=HELLO, include=["message.output_text.logprobs"])
    expected = [each.to_dict() for each in chat.choices[0].logprobs.content]
    assert [each.to_dict() for each in response.output[0].content[0].logprobs] == expected


def test_truncation_leaves_out_only_the_oldest_turns_that_do_not_fit(server, post):
    def prompt(history, **more):
        asked = {"instructions": SYSTEM, "input": history, "max_output_tokens": 2}
        reply = post(RESPONSES, **asked, **EXTRA, **more).json()
        return server.tokenizer.decode(reply["prompt_token_ids"], False)

    def kept(text):
        return [number for number in range(5) if f"#{number}" in text]

    assert prompt(HELLO, truncation="auto") == prompt(HELLO)
    long = [f"#{number}{'é' * 130}" for number in range(5)]
    text = prompt([{"role": "user", "content": each} for each in long], truncation="auto")
    assert (kept(text), SYSTEM in text) == ([2, 3, 4], True)
    call, output = {"type": "function_call", "name": "f"}, {"type": "function_call_output"}
    steps = [item for each in long for item in (call, output | {"output": each})]
    text = prompt([*HELLO, *steps], truncation="auto")
    assert (kept(text), "The sky is" in text) == ([3, 4], True)
    too_long = post(RESPONSES, input="é" * 600, truncation="auto")
    assert too_long.json()["error"]["code"] == "context_length_exceeded"


def test_overflow_is_worded_as_each_client_expects(gpt, claude, post):
    long = [{"role": "user", "content": "é" * 600}]
    count = claude.messages.count_tokens(model="tiny", messages=long).input_tokens
    words = f"prompt is too long: {count} tokens > 1023 maximum"
    with pytest.raises(anthropic.BadRequestError, match=words):
        claude.messages.create(model="tiny", messages=long, max_tokens=9, stream=True)
    assert post(RESPONSES, input=long).json()["error"]["code"] == "context_length_exceeded"
    failed = events_of(post(RESPONSES, input=long, stream=True))[-1]
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="maximum context length is 1024"):
        list(gpt.responses.create(model="tiny", input=long, stream=True))


def test_keys_models_and_routes_are_refused_in_each_apis_shape(server, gpt, claude, post):
    asked = {"model": "tiny", "messages": HELLO, "max_tokens": 1}
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="wrong").messages.create(**asked)
    with pytest.raises(openai.AuthenticationError, match="Bearer KEY"):
        gpt.with_options(api_key="wrong").responses.create(input="Hi")
    with pytest.raises(anthropic.NotFoundError, match="and not 'other'"):
        claude.messages.count_tokens(model="other", messages=HELLO)
    with pytest.raises(openai.NotFoundError, match="and not 'other'"):
        gpt.responses.create(model="other", input="Hi")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.batches.list()
    with pytest.raises(openai.NotFoundError, match="is not a route"):
        gpt.responses.retrieve("resp_1")


def says(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (RESPONSES, {"previous_response_id": "a"}, "previous_response_id is not supported"),
        (RESPONSES, {"background": True}, "background is not supported"),
        (RESPONSES, {"max_tokens": 5}, "use max_output_tokens"),
        (RESPONSES, {"n": 2}, "n is not supported"),
        (RESPONSES, {"input": []}, "give input"),
        (RESPONSES, {"input": [{"role": 5}]}, "input.0.role is not valid"),
        (RESPONSES, {"input": says({"type": "input_image"})}, "'input_image' is not"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "nothing is stored"),
        (RESPONSES, {"input": HELLO * 4097}, "4097 entries"),
        (RESPONSES, {"tools": [{"type": "local_shell"}]}, "'local_shell' are not"),
        (RESPONSES, {"tools": [{"function": FUNCTION}]}, "beside type"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "'web_search' is not"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        (RESPONSES, {"top_k": -5, "stream": True}, "top_k is out of range"),
        (MESSAGES, {"messages": []}, "no messages"),
        (MESSAGES, {"messages": [{"role": "tool"}]}, "messages.0.role is not valid"),
        (MESSAGES, {"messages": says({"type": "image"})}, "'image' is not"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305"}]}, "'web_search_20250305'"),
        (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, "'compact'"),
        (MESSAGES, {"output_format": {"type": "json_schema"}}, "output_format.schema"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        (MESSAGES, {"max_tokens": 0}, "max_tokens must be at least 1"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(post, path, fields, words):
    response = post(path, **{"input" if path == RESPONSES else "messages": HELLO, **fields})
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert words in error["message"]
