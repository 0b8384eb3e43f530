"""Minutes of mixed requests, with cancellations and preemption, equal plain and leak nothing."""

import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import grpc
import psutil
import pytest

from paceline.cluster.client import PacelineError
from tests.support.clusters import essence, running_cluster
from tests.support.features import draw_request
from tests.support.responses import join_responses

MINUTES = 15
WARM_UP_MINUTES = 3  # caches fill, and allocators find their level


def read(cluster, prompt, options, patience=None):
    """The first so many messages as one, or the text of the dead end that its grammar came to."""
    try:
        with closing(cluster.client.stream(prompt, **options)) as stream:
            return join_responses(islice(stream, patience))
    except PacelineError as error:
        if error.code != grpc.StatusCode.FAILED_PRECONDITION:
            raise
        return str(error)


def read_over_http(cluster, prompt, seed, stream=False):
    reply = cluster.post("/v1/completions", prompt=prompt, max_tokens=30, seed=seed, stream=stream)
    assert reply.is_success
    bodies = re.findall(r"^data: (\{.*)", reply.text, re.M) if stream else [reply.text]
    return "".join(json.loads(body)["choices"][0]["text"] for body in bodies)


def draw_cases(plain, count):
    """Requests with plain's replies over gRPC and HTTP. Asking it as we go would slow the load."""
    requests = (draw_request(random.Random(seed)) for seed in range(count))
    return [(p, o, read(plain, p, o), read_over_http(plain, p, o["seed"])) for p, o in requests]


def load(cluster, cases, rng, until):
    while time.monotonic() < until:
        prompt, options, expected, text = rng.choice(cases)
        if rng.random() < 0.2:
            assert read_over_http(cluster, prompt, options["seed"], rng.random() < 0.5) == text
            continue
        # Under a new salt the prompt is new to the prefix cache.
        options = {**options, "cache_salt": str(rng.random())}
        reply = read(cluster, prompt, options, patience := rng.choice([1, 3, None]))
        if isinstance(reply, str) or (isinstance(expected, str) and not patience):
            assert reply == expected
        elif not patience:
            assert essence(reply) == essence(expected)
        elif not isinstance(expected, str):
            for choice in reply.choices:
                tokens = list(choice.token_ids)
                assert tokens == expected.choices[choice.index].token_ids[: len(tokens)]


@pytest.mark.soak
@pytest.mark.timeout(2 * 60 * MINUTES)
def test_memory_descriptors_and_blocks_stay_flat(granite, plain):
    flags = {"ranks": 2, "kv_cache_tokens": 160, "faults": "no-record"}
    cases = draw_cases(plain, 1000)
    with running_cluster(granite, **flags) as cluster, ThreadPoolExecutor(12) as pool:
        processes = [psutil.Process(child.process.pid) for child in cluster.supervisor.children]
        readings = []
        for minute in range(MINUTES):
            until = time.monotonic() + 60
            rngs = (random.Random(12 * minute + client) for client in range(12))
            for job in [pool.submit(load, cluster, cases, rng, until) for rng in rngs]:
                job.result()
            cluster.assert_clean()
            readings.append([(each.memory_info().rss >> 20, each.num_fds()) for each in processes])
            print(minute + 1, "MiB and descriptors of the router and ranks:", readings[-1])
        for (memory, files), (last_memory, last_files) in zip(
            readings[WARM_UP_MINUTES - 1], readings[-1], strict=True
        ):
            assert last_memory <= memory + 8
            assert last_files <= files + 2
        for reason in ("stop", "length", "abort", "error"):
            print(reason, cluster.metric("vllm:request_success_total", finished_reason=reason))
        assert cluster.metric("vllm:request_success_total", finished_reason="abort") > 100
        print("preemptions", preemptions := cluster.metric("vllm:num_preemptions_total"))
        assert preemptions > 100
        assert cluster.metric("paceline:restarts_total") == 0
