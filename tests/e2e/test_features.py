"""Every feature at once, on real clusters, equals plain."""

import asyncio
import json
import random
from collections import Counter

import grpc
import jsonschema
import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

from paceline.cluster.client import AsyncClient, PacelineError
from paceline.proto.inference_pb2 import FINISH_REASON_LENGTH
from tests.support.chats import wandering_chat
from tests.support.clusters import essence, layout, running_cluster
from tests.support.features import WEATHER, draw_request
from tests.support.responses import join_responses

DRAWN = [draw_request(random.Random(seed)) for seed in range(150)]
CHATS = [wandering_chat(seed) for seed in range(6)]
REQUESTS = DRAWN + CHATS
PARTS = 3
TIGHT = {"kv_cache_tokens": 160, "max_num_batched_tokens": 40, "adaptive_drafts": False}


async def serve(client, prompt, options, patience=None):
    """The reply, or the error that ended it. With `patience`, it cancels after so many messages."""
    pieces, stream = [], client.stream(prompt, timeout=30, **options)
    try:
        async for piece in stream:
            pieces.append(piece)
            if len(pieces) == patience:
                return await stream.aclose()
    except PacelineError as error:
        if error.code != grpc.StatusCode.FAILED_PRECONDITION:
            raise
        return str(error)
    return essence(join_responses(pieces))


@pytest.fixture(scope="module")
def expected(plain):
    async def one_by_one():
        async with AsyncClient(plain.address) as client:
            return [await serve(client, *request) for request in REQUESTS]

    return asyncio.run(one_by_one())


def prompt_of_chat(cluster, messages, options):
    tools = [{"function": tool} for tool in options["tools"]]
    fields = {"tools": tools, "chat_template_kwargs": options["template_kwargs"]}
    return cluster.post("/tokenize", messages=messages, **fields).json()["tokens"]


def test_a_strict_tools_calls_are_valid_wherever_they_start(expected):
    choices = [reply[0][0] for reply in expected[-len(CHATS) :]]
    assert any(each.text for each in choices)
    assert any(each.reasoning for each in choices)
    calls = [
        call
        for each in choices
        for call in each.tool_calls[: -1 if each.finish_reason == FINISH_REASON_LENGTH else None]
    ]
    assert len(calls) >= 3
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), WEATHER)


def assert_equals_plain(cluster, expected, seed, part):
    """Sends the chats, and one of the `PARTS` of the drawn requests."""
    rng, scripts = random.Random(seed), []
    chosen = [*range(part, len(DRAWN), PARTS), *range(len(DRAWN), len(REQUESTS))]
    for index in chosen:
        (prompt, options), reply = REQUESTS[index], expected[index]
        if "tools" in options:
            prompt = prompt_of_chat(cluster, prompt, options)
        for choice in [] if isinstance(reply, str) else reply[0]:
            count = rng.choice([0, 1, 3, 8, 15])
            tokens = [*prompt, *choice.token_ids]
            scripts.append({"tokens": tokens, "count": count, "right": rng.randint(0, count)})
    cluster.set_scripts(scripts)
    # Each comes twice: once to be read to the end, and once to be cancelled.
    jobs = [(index, patience) for index in chosen for patience in (None, 2)]
    rng.shuffle(jobs)

    async def one_stream(client):
        while jobs:
            index, patience = jobs.pop()
            reply = await serve(client, *REQUESTS[index], patience)
            assert patience or reply == expected[index], REQUESTS[index]

    async def run():
        async with AsyncClient(cluster.address) as client:
            await asyncio.gather(*(one_stream(client) for _ in range(8)))

    asyncio.run(run())
    cluster.assert_clean()


@pytest.mark.parametrize(
    ("part", "flags"),
    [
        (0, {"ranks": 1, "threads": 2, **TIGHT}),
        (1, {"tensor_parallel_size": 2, "run_ahead": False, **TIGHT}),
        (2, {"data_parallel_size": 3, "max_num_batched_tokens": 16, "faults": "slow-grammars"}),
        (1, {"data_parallel_size": 2, "faults": "busy-device buckets", **TIGHT}),
    ],
    ids=str,
)
def test_any_mix_of_features_equals_plain(granite, expected, part, flags):
    with running_cluster(granite, **flags) as cluster:
        assert_equals_plain(cluster, expected, str(flags), part)
        assert cluster.metric("vllm:spec_decode_num_accepted_tokens_total") > 100
        assert cluster.metric("vllm:num_preemptions_total") or "kv_cache_tokens" not in flags
        assert cluster.metric("paceline:over_runs_total")


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("fault", ["keep-over-runs", "no-grammar-rollback", "one-penalty-history"])
def test_the_comparison_notices_a_fault(granite, expected, fault, part):
    with (
        running_cluster(granite, faults=fault, **TIGHT) as cluster,
        pytest.raises((AssertionError, PacelineError)),
    ):
        assert_equals_plain(cluster, expected, 0, part)


def test_steps_are_fed_while_the_device_is_busy(granite, expected):
    with running_cluster(
        granite, **layout("dp2 tp2"), speculate="off", faults="busy-device"
    ) as cluster:
        assert_equals_plain(cluster, expected, 0, part=0)
        before = cluster.metric("paceline:steps_total", fed="true")
        cluster.client.generate([5], max_tokens=200, ignore_eos=True)
        assert cluster.metric("paceline:steps_total", fed="true") > before > 0


@pytest.fixture(scope="module")
def logprobs_after(granite):
    model = AutoModelForCausalLM.from_pretrained(granite, dtype=torch.float32)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach().log_softmax(-1)


@pytest.fixture(scope="module")
def unrounded(granite):
    with running_cluster(granite, ranks=2, adaptive_drafts=False, faults="unrounded") as cluster:
        yield cluster


def test_logprobs_are_those_of_transformers_even_with_a_warm_cache(unrounded, logprobs_after):
    prompt = list(range(100, 140))
    options = {"max_tokens": 9, "temperature": 2, "seed": 1, "logit_bias": {7: 5}}
    for _ in range(2):
        reply = unrounded.client.generate(prompt, logprobs=3, prompt_logprobs=3, **options)
        tokens = [*prompt, *reply.choices[0].token_ids]
        entries = [*reply.prompt_logprobs, *reply.choices[0].logprobs]
        for token, entry, row in zip(tokens[1:], entries, logprobs_after(tokens[:-1]), strict=True):
            assert (entry.token_id, entry.logprob) == (
                token,
                pytest.approx(row[token].item(), abs=0.02),
            )
            assert entry.top_logprobs == pytest.approx(row.topk(3).values.tolist(), abs=0.02)
            assert entry.top_logprobs == pytest.approx(row[entry.top_ids].tolist(), abs=0.02)


def test_sampled_replies_follow_the_models_distribution(unrounded, logprobs_after):
    """Three tokens, so that the second is a verified draft and the third follows one."""
    prompt, chances = [9, 8, 7], {(): 1.0}
    for _ in range(3):
        tops = {reply: logprobs_after([*prompt, *reply])[-1].topk(3) for reply in chances}
        chances = {
            (*reply, int(token)): chances[reply] * float(chance)
            for reply, (values, ids) in tops.items()
            for token, chance in zip(ids, (values / 1.5).softmax(0), strict=True)
        }
    options = {"max_tokens": 3, "temperature": 1.5, "top_k": 3, "ignore_eos": True, "n": 128}
    unrounded.set_scripts([{"tokens": [*prompt, *r], "count": 1, "right": 1} for r in chances])
    for drafts in (0, 1):
        seeds = range(10_000 * drafts, 10_000 * drafts + 20 * 128, 128)
        requests = [(prompt, {**options, "seed": seed, "max_drafts": drafts}) for seed in seeds]
        replies = unrounded.one_by_one(requests)
        seen = Counter(tuple(choice.token_ids) for each in replies for choice in each.choices)
        assert set(seen) <= set(chances)
        wanted = np.array(list(chances.values()))
        observed = [seen[reply] for reply in chances]
        assert chisquare(observed, wanted / wanted.sum() * seen.total()).pvalue > 1e-3
        assert (sum(each.usage.accepted_draft_tokens for each in replies) > 500) == drafts


def test_seeds(cluster):
    def generate(**options):
        return cluster.client.generate([5] * 40, temperature=None, max_tokens=9, **options)

    unseeded = [generate() for _ in range(20)]
    assert len({tuple(reply.choices[0].token_ids) for reply in unseeded}) > 15
    assert essence(generate(seed=unseeded[0].seed)) == essence(unseeded[0])
    three = generate(seed=-1, n=3)
    assert [choice.index for choice in three.choices] == [0, 1, 2]
    assert three.choices[1].token_ids == generate(seed=three.choices[1].seed).choices[0].token_ids
    assert three.usage.completion_tokens == sum(len(choice.token_ids) for choice in three.choices)
