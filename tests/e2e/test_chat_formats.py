"""Published chat formats through a whole server. Grammars make the random model keep to them."""

import json

import jsonschema
import openai
import pytest

from tests.checkpoints import write_checkpoint
from tests.support.chats import HELLO, STRICT
from tests.support.clusters import running_cluster
from tests.support.features import SCHEMA, WEATHER
from tests.support.published_chats import VOCAB_SIZE, needs_templates, write_text_files

pytestmark = needs_templates

ASKED = {"model": "tiny", "seed": 3, "max_tokens": 200, "reasoning_effort": "low"}
ASKED["extra_body"] = {"thinking_token_budget": 6}


@pytest.mark.parametrize("name", ["gpt-oss", "kimi-k2.5"])
def test_a_client_reasons_calls_and_answers(name, tmp_path):
    folder = write_checkpoint(
        "llama", tmp_path, vocab_size=VOCAB_SIZE, max_position_embeddings=2048
    )
    write_text_files(name, folder)
    with (
        running_cluster(folder, ranks=1, served_model_name="tiny") as cluster,
        openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0) as sdk,
    ):
        calling = {
            **ASKED,
            "messages": HELLO,
            "tools": [{"type": "function", "function": STRICT[0]}],
        }
        calling["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
        (choice,) = sdk.chat.completions.create(**calling).choices
        message, (call,) = choice.message, choice.message.tool_calls
        assert (choice.finish_reason, message.content) == ("tool_calls", None)
        assert message.reasoning_content
        jsonschema.validate(json.loads(call.function.arguments), WEATHER)

        with sdk.chat.completions.stream(**calling) as stream:
            streamed = stream.get_final_completion().choices[0].message
        (same,) = streamed.tool_calls
        assert (same.id, same.function.arguments) == (call.id, call.function.arguments)
        assert streamed.reasoning_content == message.reasoning_content

        options = {"tools": STRICT[:1], "tool_name": "weather", "seed": 3, "temperature": 1}
        options |= {"thinking_token_budget": 6, "template_kwargs": {"reasoning_effort": "low"}}
        (over_grpc,) = cluster.client.generate(HELLO, **options).choices
        assert over_grpc.reasoning == message.reasoning_content
        assert over_grpc.tool_calls[0].arguments == call.function.arguments

        history = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
        answer = sdk.chat.completions.create(**ASKED, messages=history, response_format=shape)
        jsonschema.validate(json.loads(answer.choices[0].message.content), SCHEMA)
        assert 0 < answer.usage.completion_tokens_details.reasoning_tokens <= 6
