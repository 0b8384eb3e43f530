"""Scripted replies, as the real SDKs read them: whole, and streamed a token at a time."""

import json
import random

import anthropic
import httpx2
import openai
import pytest

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.proto.inference_pb2 import FINISH_REASON_STOP, Logprobs
from paceline.proto.wire_pb2 import Outcome
from paceline.router.frontend.apis.anthropic import translation as messages
from paceline.router.frontend.apis.anthropic.bodies import MessagesBody
from paceline.router.frontend.apis.anthropic.replies import MessageWriter
from paceline.router.frontend.apis.responses import translation as responses
from paceline.router.frontend.apis.responses.bodies import ResponsesBody
from paceline.router.frontend.apis.responses.replies import ResponseWriter
from paceline.router.frontend.apis.responses.tools import CustomInput, Toolbox
from paceline.router.frontend.apis.shared.replies import to_long_json
from paceline.router.frontend.apis.shared.translation import chat_request
from paceline.router.frontend.formats.chat_format import Call
from paceline.router.frontend.input.validation import Validator
from paceline.router.frontend.output.reply import Delta
from tests.router.requests import StagedReply, lone_generation

HELLO = [{"role": "user", "content": "Hi"}]
ASKED = {"model": "tiny", "messages": HELLO, "max_tokens": 200}
ARGUMENTS = {"input": 'The "quick" brown fox\njumps over the lazy dog'}
CALL = f"<tool_call>{json.dumps({'name': 'act', 'arguments': ARGUMENTS})}</tool_call><|end|>"
GARBLED = '<tool_call>{"name": "act", "arguments": {"path": "a" ? 5}}</tool_call>' + CALL


@pytest.fixture(scope="module")
def validator(granite):
    launch = plan_launches(str(granite), Settings(device="cpu", kv_cache_tokens=512))[0]
    return Validator(launch.model, launch.limits)


def spoken(validator, chat, writer, script, stream):
    """`script` is the model's text, which a pause ends unless it ends itself, or its events."""
    reply = StagedReply(validator.validate(chat_request(chat)), validator.tokenizer)
    writer.start(lone_generation(reply))
    events = writer.first_events()
    if isinstance(script, str):
        for token in validator.tokenizer.encode(script, add_bos=False):
            if not reply.ended:
                reply.commit(Outcome(tokens=[token], logprobs=[Logprobs(token_id=token)]))
                events += writer.add(reply.take()) if stream and not reply.ended else []
        if not reply.ended:
            reply.abort()
        events += writer.add(reply.take())
    else:
        events += writer.add(Delta(0, events=script, finish_reason=FINISH_REASON_STOP))
    if not stream:
        return httpx2.Response(200, json=json.loads(to_long_json(writer.reply())))
    body = writer.spell(events + writer.last_events())
    return httpx2.Response(200, content=body, headers={"content-type": "text/event-stream"})


@pytest.fixture(scope="module")
def claude(validator):
    def saying(script):
        def answer(request):
            body = MessagesBody.read(request.content)
            writer = MessageWriter(body, "1", "tiny", validator.lengths)
            return spoken(validator, messages.as_chat(body, True), writer, script, body.stream)

        http = httpx2.Client(transport=httpx2.MockTransport(answer), trust_env=False)
        return anthropic.Anthropic(base_url="http://127.0.0.1", api_key="a", http_client=http)

    return saying


@pytest.fixture(scope="module")
def respond(validator):
    def respond(script, **asked):
        """The output, which a stream must agree on, and that stream's events."""

        def answer(request):
            body = ResponsesBody.read(request.content)
            chat = responses.as_chat(body, toolbox := Toolbox(body))
            writer = ResponseWriter(body, toolbox, validator.tokenizer, "1", "tiny")
            return spoken(validator, chat, writer, script, body.stream)

        http = httpx2.Client(transport=httpx2.MockTransport(answer), trust_env=False)
        gpt = openai.OpenAI(base_url="http://127.0.0.1", api_key="a", http_client=http)
        asked |= {"model": "tiny", "input": "Hi", "temperature": 0}
        whole, events = (
            gpt.responses.create(**asked),
            list(gpt.responses.create(**asked, stream=True)),
        )
        done = [each.item for each in events if each.type == "response.output_item.done"]
        assert whole.output == done == events[-1].response.output
        return whole, events

    return respond


def deltas(events, kind):
    return [each for each in events if each.type == f"response.{kind}.delta"]


def test_a_calls_input_is_streamed_as_it_is_written(claude, respond):
    with claude(CALL).messages.stream(**ASKED, tools=[{"name": "act"}]) as stream:
        pieces = [each.partial_json for each in stream if each.type == "input_json"]
        reply = stream.get_final_message()
    assert len(pieces) > 9
    assert json.loads("".join(pieces)) == reply.content[0].input == ARGUMENTS
    assert reply.stop_reason == "tool_use"
    whole, events = respond(CALL, tools=[{"type": "custom", "name": "act"}])
    pieces = [each.delta for each in deltas(events, "custom_tool_call_input")]
    assert len(pieces) > 9
    assert "".join(pieces) == whole.output[0].input == ARGUMENTS["input"]


@pytest.mark.parametrize("seed", range(20))
def test_a_custom_input_is_decoded_however_it_is_cut(seed):
    rng, decoder = random.Random(seed), CustomInput()
    text = "".join(rng.choices('au"\\\n\x01é😀', k=40))
    rest, decoded = json.dumps({"input": text, "more": "b"}, ensure_ascii=seed % 2 == 0), ""
    while rest:
        size = rng.randint(1, 7)
        decoded, rest = decoded + decoder.push(rest[:size]), rest[size:]
    assert decoded == text


def test_a_call_cut_anywhere_is_whole_or_cannot_run(validator, claude, respond):
    client, statuses = claude(CALL), set()
    for limit in range(1, len(validator.tokenizer.encode(CALL, add_bos=False)), 3):
        asked = ASKED | {"max_tokens": limit, "tools": [{"name": "act"}]}
        with client.beta.messages.stream(**asked) as stream:
            replies = stream.get_final_message(), client.beta.messages.create(**asked)
        for reply in replies:
            assert reply.stop_reason == "max_tokens"
            assert all(b.input == ARGUMENTS for b in reply.content if b.type == "tool_use")
        tools = [{"type": "function", "name": "act"}]
        output = respond(CALL, max_output_tokens=limit, tools=tools)[0].output
        for call in (item for item in output if item.type == "function_call"):
            statuses.add(call.status)
            if call.status == "completed":
                assert json.loads(call.arguments) == ARGUMENTS
            else:
                assert call.arguments.startswith("{")
                assert not call.arguments.endswith("}")
        tools[0]["type"] = "custom"
        output = respond(CALL, max_output_tokens=limit, tools=tools)[0].output
        assert all(i.input == ARGUMENTS["input"] for i in output if i.type == "custom_tool_call")
    assert "incomplete" in statuses


def test_a_call_that_cannot_be_read_leaves_the_parts_after_it_whole(claude, respond):
    client, asked = claude(GARBLED), ASKED | {"tools": [{"name": "act"}]}
    with client.beta.messages.stream(**asked) as stream:
        replies = stream.get_final_message(), client.beta.messages.create(**asked)
    for reply in replies:
        assert [each.input for each in reply.content if each.type == "tool_use"] == [ARGUMENTS]
        assert reply.incomplete_content[0].partial_json.startswith('{"path": "a')
    with client.messages.stream(**asked) as stream:
        assert stream.get_final_message().stop_reason == "schema_enforcement_failed"
    broken, *_, whole = respond(GARBLED, tools=asked["tools"])[0].output
    assert (broken.status, whole.status) == ("incomplete", "completed")


def test_a_search_for_tools_goes_back_to_the_client(respond):
    call = Call('{"query": "sky"}', 0, "tool_search", "c")
    (item,) = respond([call], tools=[{"type": "tool_search", "execution": "client"}])[0].output
    assert (item.type, item.execution) == ("tool_search_call", "client")
    assert item.arguments == {"query": "sky"}


def test_only_the_texts_tokens_have_logprobs(respond):
    script = f"<think>The sky is green</think>\n\nThe sky is blue é{CALL}"
    asked = {"include": ["message.output_text.logprobs"], "tools": [{"name": "act"}]}
    whole, events = respond(script, **asked)
    _, message, _ = whole.output
    (content,) = message.content
    assert bytes(b for each in content.logprobs for b in each.bytes).decode() == "The sky is blue é"
    streamed = [each.token for delta in deltas(events, "output_text") for each in delta.logprobs]
    assert streamed == [each.token for each in content.logprobs]


def test_a_pause_ends_a_turn_in_words_that_clients_know(claude, respond):
    assert claude("The sky").messages.create(**ASKED).stop_reason == "pause_turn"
    assert respond("The sky")[0].incomplete_details.reason == "interrupted"
