"""Published checkpoints against transformers in fp32: `make test-models`."""

import asyncio
import json
import math
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import agents
import anthropic
import jsonschema
import openai
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline.cluster.cli.bench.load import read_workload
from tests.support.clusters import essence, running_cluster
from tests.support.packers import compressed

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1800)]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
WORKLOADS = Path(__file__).parents[2] / "benchmarks/workloads"
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
CHATS = [
    [SYSTEM, *chat]
    for chat in read_workload(WORKLOADS / "chat.jsonl")[:6]
    + read_workload(WORKLOADS / "edit.jsonl")
]
NEAR_TIE = 0.05


@torch.no_grad()
def logprobs_of(model, prompt, tokens):
    """Fed our tokens, so that one near-tie does not hide the rest of the reply."""
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(1)


@pytest.mark.parametrize(("model", "revision"), [(GRANITE, None), (SMOL, SMOL_COMMIT)])
def test_greedy_tokens_are_those_of_transformers_and_of_plain(model, revision):
    requests = [(chat, {"max_tokens": 64, "logprobs": 5}) for chat in CHATS]
    with running_cluster(model, revision=revision, plain=True) as plain:
        replies, plain_logits = plain.one_by_one(requests), plain.take_logits()
    with running_cluster(model, revision=revision, ranks=2, max_num_batched_tokens=100) as fast:
        fast_replies, logits = fast.all_at_once(requests), fast.take_logits()
    assert list(map(essence, fast_replies)) == list(map(essence, replies))
    assert {history: logits.get(history) for history in plain_logits} == plain_logits
    assert sum(reply.usage.accepted_draft_tokens for reply in fast_replies) > 30

    tokenizer = AutoTokenizer.from_pretrained(model, revision=revision)
    oracle = AutoModelForCausalLM.from_pretrained(model, revision=revision, dtype=torch.float32)
    shortfalls, scored = [], []
    for chat, reply in zip(CHATS, replies, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        tokens = list(reply.choices[0].token_ids)
        assert reply.usage.prompt_tokens == len(prompt)
        assert reply.choices[0].text == tokenizer.decode(tokens, skip_special_tokens=True)
        rows = logprobs_of(oracle, prompt, tokens)
        shortfalls += (rows.amax(1) - rows[range(len(tokens)), tokens]).tolist()
        scored.append((prompt, reply.choices[0], rows))
    differing = [each for each in shortfalls if each > 0]
    print(f"{model}: {len(differing)} of {len(shortfalls)} tokens differ, by {differing}")
    assert max(shortfalls) < NEAR_TIE
    assert len(differing) <= len(shortfalls) / 100

    del oracle
    narrow = AutoModelForCausalLM.from_pretrained(model, revision=revision, dtype=torch.bfloat16)
    errors = []
    for prompt, choice, rows in scored[:3]:  # bf16 is slow on a processor that lacks it
        ids = torch.tensor([row.top_ids for row in choice.logprobs])
        ours = torch.tensor([row.top_logprobs for row in choice.logprobs])
        theirs = logprobs_of(narrow, prompt, list(choice.token_ids)).gather(1, ids)
        errors.append((torch.stack([ours, theirs]) - rows.gather(1, ids)).flatten(1))
    ours, theirs = torch.cat(errors, 1).abs().mean(1).tolist()
    print(f"{model}: logprobs are {ours:.4f} from fp32's, and {theirs:.4f} in transformers' bf16")
    assert ours < theirs


def test_int8_keeps_the_perplexity_in_about_half_the_memory():
    """On the Python language reference, which comes with the standard library."""
    texts = [topics[name][:2000] for name in ("assignment", "exceptions", "naming", "types", "try")]
    requests = [(text, {"max_tokens": 1, "prompt_logprobs": 0}) for text in texts]
    figures = []
    for quantization in ("none", "int8"):
        with running_cluster(GRANITE, quantization=quantization) as cluster:
            scores = [
                row.logprob for r in cluster.all_at_once(requests) for row in r.prompt_logprobs
            ]
            held = cluster.client.server_info().ranks[0].weight_bytes
        figures.append((math.exp(-sum(scores) / len(scores)), held))
    print(f"{len(scores)} tokens; perplexity and bytes in 16 bits and int8: {figures}")
    (exact, whole), (rounded, half) = figures
    assert rounded == pytest.approx(exact, rel=0.01)
    assert rounded != exact
    assert whole < 0.76 * 2.67e9
    assert half <= 0.55 * 2.67e9


def test_granite_packed_by_compressed_tensors_answers_and_equals_plain(tmp_path):
    folder = shutil.copytree(snapshot_download(GRANITE), tmp_path / "packed")
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    compressed("W4A16", "pack-quantized", group_size=32).apply(folder)
    ask = {"role": "user", "content": "What is the capital of France?"}
    requests = [(chat, {"max_tokens": 24}) for chat in ([SYSTEM, ask], *CHATS[:2], CHATS[-1])]
    with running_cluster(folder, plain=True) as plain:
        expected, info = plain.one_by_one(requests), plain.client.server_info()
    with running_cluster(folder, ranks=2) as fast:
        assert list(map(essence, fast.all_at_once(requests))) == list(map(essence, expected))
    print(*(reply.choices[0].text for reply in expected), sep="\n")
    assert "Paris" in expected[0].choices[0].text
    assert info.quantization == "int4"
    assert info.ranks[0].weight_bytes < 0.33 * 2.67e9


def record(**properties):
    fixed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **fixed}


WORD = {"type": "string", "maxLength": 24}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 1, "maximum": 120}),
    record(mood={"enum": ["glad", "sad", "très bien"]}, sure={"type": "boolean"}),
    {"type": "array", "items": WORD, "minItems": 2, "maxItems": 3},
    {"$defs": {"place": record(city=WORD)}, **record(home={"$ref": "#/$defs/place"})},
    record(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        note={"anyOf": [WORD, {"type": "null"}]},
    ),
]


@pytest.fixture(scope="module")
def served():
    """For the last tests alone, so that it is never in memory beside another."""
    with running_cluster(GRANITE, kv_cache_tokens=16384) as cluster:
        yield cluster


def test_a_hundred_replies_fit_their_schemas(served):
    schemas = SCHEMAS * 20
    requests = [
        (CHATS[seed % 6], {"json_schema": schema, "temperature": seed % 3 / 2, "seed": seed})
        for seed, schema in enumerate(schemas)
    ]
    replies = served.all_at_once(requests)
    ask = {"role": "user", "content": "Ann is 30. Give her name and age as JSON."}
    free = served.client.generate([SYSTEM, ask], json_object=True, max_tokens=40)
    for schema, reply in zip(schemas, replies, strict=True):
        jsonschema.validate(json.loads(reply.choices[0].text), schema)
    # Where the schema leaves the keys open, masking the model's white space would garble them.
    assert list(json.loads(free.choices[0].text)) == ["name", "age"]
    assert len({reply.choices[0].text for reply in replies}) > 50
    print(*(reply.choices[0].text for reply in replies[:10]), sep="\n")


ERRAND = "Call a tool if one can help. Once you have its result, answer the user in plain words."
QUESTION = "What is the weather in Paris?"
FORECAST = "It is 17 degrees and raining in Paris."


def test_the_agents_sdk_and_anthropics_run_the_same_tool_loop(served):
    agents.set_tracing_disabled(True)  # or it would send its traces to OpenAI
    cities = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Gives the current weather in a city."""
        cities.append(city)
        return FORECAST

    async def whole_and_streamed():
        async with openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key="unused") as client:
            agent = agents.Agent(
                name="Forecaster",
                instructions=ERRAND,
                model=agents.OpenAIResponsesModel(GRANITE, client),
                model_settings=agents.ModelSettings(temperature=0, max_tokens=100),
                tools=[get_weather],
            )
            whole = await agents.Runner.run(agent, QUESTION, max_turns=4)
            streamed = agents.Runner.run_streamed(agent, QUESTION, max_turns=4)
            async for _ in streamed.stream_events():
                pass
            return whole, streamed

    whole, streamed = asyncio.run(whole_and_streamed())
    print(*whole.to_input_list(), streamed.context_wrapper.usage, sep="\n")
    assert cities == ["Paris", "Paris"]
    assert "17" in whole.final_output
    assert streamed.final_output == whole.final_output
    assert streamed.context_wrapper.usage.input_tokens_details.cached_tokens > 0

    tool = {"name": get_weather.name, "description": get_weather.description, "strict": True}
    tool["input_schema"] = get_weather.params_json_schema
    asked = {"model": GRANITE, "system": ERRAND, "tools": [tool], "max_tokens": 32_000}
    # As Claude Code asks, though Granite does not think.
    asked["thinking"] = {"type": "enabled", "budget_tokens": 31_999}
    history = [{"role": "user", "content": QUESTION}]
    with anthropic.Anthropic(base_url=served.url, api_key="unused") as claude:

        def reply():
            greedy = {"temperature": 0}
            with claude.messages.stream(**asked, messages=history, extra_body=greedy) as stream:
                print(message := stream.get_final_message())
            history.append({"role": "assistant", "content": message.content})
            return message.content[-1]

        call = reply()
        assert (call.name, call.input) == ("get_weather", {"city": "Paris"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
        history.append({"role": "user", "content": [result]})
        assert reply().text == whole.final_output
