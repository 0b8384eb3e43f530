"""What a trainer reads beside the tokens: routed experts, and the sampler's own logprobs."""

import base64
import io
import math
from functools import partial

import numpy as np
import pytest
import torch

from paceline.cluster.client import PacelineError
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.common.errors import StartupError
from tests.support.clusters import essence, running_cluster
from tests.support.commands import run
from tests.support.faults import restarts

PROMPT = [5, 6, 7, 8] * 10
ROLLOUT = {"max_tokens": 60, "ignore_eos": True, "temperature": 0.7, "seed": 3, "logprobs": 3}
FILTERS = {"top_k": 40, "top_p": 0.8, "min_p": 0.02}
PROCESSED = {"logprobs_mode": "processed_logprobs"}
ROUTED = ROLLOUT | {"return_routed_experts": True}
REQUESTS = [
    (PROMPT, ROUTED | PROCESSED | FILTERS | {"n": 2}),
    (PROMPT, ROUTED | {"temperature": 0}),
    (PROMPT, ROLLOUT),
    ([9], ROUTED | PROCESSED | {"frequency_penalty": 0.5, "regex": "[a-z ]{90}"}),
    (list(range(10, 90)), ROUTED | {"max_tokens": 1}),
    *(([11 + i] * 20, ROUTED | {"temperature": i % 2, "max_tokens": 90}) for i in range(4)),
]


with_routes = partial(running_cluster, enable_return_routed_experts=True)


@pytest.fixture(scope="module")
def alone(granite):
    with with_routes(granite, plain=True, max_unread_bytes=20_000) as running:
        yield running


@pytest.fixture(scope="module")
def busy(granite):
    tight = {"kv_cache_tokens": 192, "max_model_len": 160, "max_num_batched_tokens": 32}
    with with_routes(
        granite, data_parallel_size=2, max_num_seqs=8, faults="scripted-death", **tight
    ) as running:
        yield running


def routes_of(choice):
    return np.load(io.BytesIO(choice.routed_experts))


def test_routes_are_the_choices_of_transformers(alone, granite):
    from transformers import AutoModelForCausalLM

    (choice,) = alone.client.generate(PROMPT, **ROUTED).choices
    model = AutoModelForCausalLM.from_pretrained(granite, dtype=torch.float32)
    inputs, routers = [], [m for name, m in model.named_modules() if name.endswith("router")]
    for router in routers:
        router.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    with torch.no_grad():
        model(torch.tensor([[*PROMPT, *choice.token_ids[:-1]]]))
        weights = [next(router.parameters()) for router in routers]
        scores = torch.stack(
            [x.flatten(0, -2) @ w.T for x, w in zip(inputs, weights, strict=True)], 1
        )
    expected, actual = (
        scores.topk(model.config.num_experts_per_tok).indices.numpy(),
        routes_of(choice),
    )
    assert (actual.shape, actual.dtype) == (expected.shape, np.uint8)
    assert (actual == expected).mean() > 0.99  # KV in fp16 may swap a near tie
    assert (actual[1:] == expected[:-1]).mean() < 0.9


def test_no_speed_up_preemption_or_restart_changes_them(alone, busy):
    expected = alone.one_by_one(REQUESTS)
    for _ in range(2):  # then with a warm prefix cache and recorded passes
        replies = busy.all_at_once(REQUESTS)
        assert list(map(essence, replies)) == list(map(essence, expected))
    usages = [reply.usage for reply in replies]
    assert 0 < sum(u.accepted_draft_tokens for u in usages) < sum(u.draft_tokens for u in usages)
    assert busy.metric("vllm:num_preemptions_total")
    busy.kill_last_rank_after(5)
    replies = busy.all_at_once(REQUESTS[-4:])
    assert restarts(busy) == 1
    assert list(map(essence, replies)) == list(map(essence, expected[-4:]))


def test_nor_do_graph_buckets_and_fed_steps(alone, granite):
    with with_routes(
        granite,
        data_parallel_size=2,
        max_num_batched_tokens=32,
        faults="buckets busy-device",
    ) as padded:
        requests = [(prompt, options | {"max_drafts": 0}) for prompt, options in REQUESTS[4:]]
        replies = padded.all_at_once(REQUESTS) + padded.all_at_once(requests)
        assert padded.metric("paceline:steps_total", fed="true")
    assert list(map(essence, replies)) == list(map(essence, alone.one_by_one(REQUESTS + requests)))


@pytest.mark.parametrize("mode", [{}, PROCESSED, PROCESSED | FILTERS, PROCESSED | {"top_k": 1}])
def test_scoring_gives_the_logprobs_of_sampling(alone, busy, mode):
    (choice,) = busy.client.generate(PROMPT, **ROLLOUT | mode).choices

    def scored(**changes):
        options = ROLLOUT | mode | {"max_tokens": 1, "prompt_logprobs": 3} | changes
        reply = alone.client.generate([*PROMPT, *choice.token_ids], **options)
        return reply.prompt_logprobs[len(PROMPT) - 1 :]

    assert scored() == list(choice.logprobs)
    assert (scored(temperature=0.71, top_k=40) == list(choice.logprobs)) == (not mode)


def test_processed_logprobs_follow_penalties_and_masks(alone):
    options = ROLLOUT | {"max_tokens": 1, "logprobs": 20}
    raw = alone.client.generate(PROMPT, **options).choices[0].logprobs[0]
    ids = raw.top_ids[1:4]
    options |= PROCESSED | {"allowed_token_ids": ids, "logit_bias": {ids[0]: 5}}
    entry = alone.client.generate(PROMPT, **options).choices[0].logprobs[0]
    logits = (torch.tensor(raw.top_logprobs[1:4]) + torch.tensor([5, 0, 0])) / 0.7
    assert entry.top_ids == ids
    assert entry.top_logprobs == pytest.approx(logits.log_softmax(0).tolist(), abs=1e-4)
    scored = alone.client.generate([*PROMPT, ids[0]], prompt_logprobs=0, max_tokens=1, **PROCESSED)
    assert scored.prompt_logprobs[-1].logprob == -math.inf


@pytest.mark.parametrize(
    ("rule", "goes_on"),
    [(FILTERS, True), ({"repetition_penalty": 1.5}, True), ({"frequency_penalty": 2}, False)],
)
def test_a_reply_resumed_from_its_prefix(busy, rule, goes_on):
    options = ROLLOUT | PROCESSED | rule
    (whole,) = busy.client.generate(PROMPT, **options).choices
    resumed = busy.client.generate([*PROMPT, *whole.token_ids[:25]], **options | {"max_tokens": 35})
    assert (resumed.choices[0].logprobs[:] == whole.logprobs[25:]) == goes_on


def test_http_has_vllms_shapes(alone):
    (expected,) = alone.client.generate(PROMPT, **ROUTED).choices
    body = ROUTED | {"prompt": PROMPT, "return_tokens_as_token_ids": True}
    (choice,) = alone.post("/v1/completions", **body).json()["choices"]
    assert base64.b64decode(choice["routed_experts"]) == expected.routed_experts
    assert choice["logprobs"]["tokens"] == [f"token_id:{each}" for each in expected.token_ids]
    assert (
        alone.post("/v1/completions", **body, stream=True).text.count(choice["routed_experts"]) == 1
    )
    del body["prompt"]
    body |= {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
    (choice,) = alone.post("/v1/chat/completions", **body).json()["choices"]
    assert choice["routed_experts"]
    assert choice["logprobs"]["content"][0]["token"].startswith("token_id:")


def test_refusals(alone, granite, llama):
    row = routes_of(alone.client.generate([5], **ROUTED).choices[0])[0].nbytes
    fits = {"return_routed_experts": True, "ignore_eos": True, "n": 20_000 // (300 * row)}
    for options, message in [
        ({"logprobs_mode": "raw_logits"}, "logprobs_mode"),
        (PROCESSED | {"prompt_logprobs": 0, "presence_penalty": 1}, "presence_penalty"),
        (fits | {"n": 128}, "the prompt's routed experts"),
    ]:
        with pytest.raises(PacelineError, match=message):
            list(alone.client.stream([5] * 300, **options))
    # These outgrow --max-unread-bytes only as they run, and are not dropped for it.
    reply = alone.client.generate([5] * 300, **fits, max_tokens=30)
    assert sum(len(choice.routed_experts) for choice in reply.choices) > 20_000
    with pytest.raises(StartupError, match="dense"):
        plan_launches(str(llama), Settings(enable_return_routed_experts=True))
    assert "needs --api-key" in run("serve", granite, "--enable-return-routed-experts").stderr


def test_a_server_without_the_flag_and_with_another_default(alone, granite):
    with running_cluster(granite, **PROCESSED) as other:
        with pytest.raises(PacelineError, match="--enable-return-routed-experts"):
            other.client.generate(PROMPT, **ROUTED)
        raw = ROLLOUT | {"logprobs_mode": "raw_logprobs"}
        replies = other.one_by_one([(PROMPT, ROLLOUT), (PROMPT, raw)])
    expected = alone.one_by_one([(PROMPT, ROLLOUT | PROCESSED), (PROMPT, ROLLOUT)])
    assert list(map(essence, replies)) == list(map(essence, expected))
    # One request has other logprobs on the two.
    assert replies[0].system_fingerprint != expected[0].system_fingerprint
