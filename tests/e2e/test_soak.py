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


def check_whole(cluster, plain, prompt, options):
    reply, expected = (read(each, prompt, options) for each in (cluster, plain))
    if isinstance(expected, str):
        assert reply == expected
    else:
        assert essence(reply) == essence(expected)


def check_cancelled(cluster, plain, prompt, options, patience):
    start, expected = read(cluster, prompt, options, patience), read(plain, prompt, options)
    if isinstance(start, str):
        assert start == expected
    elif not isinstance(expected, str):
        for choice in start.choices:
            tokens = list(choice.token_ids)
            assert tokens == expected.choices[choice.index].token_ids[: len(tokens)]


def check_http(cluster, plain, prompt, seed, stream):
    def text_from(server):
        reply = server.post(
            "/v1/completions", prompt=prompt, max_tokens=30, seed=seed, stream=stream
        )
        assert reply.is_success
        bodies = re.findall(r"^data: (\{.*)", reply.text, re.M) if stream else [reply.text]
        return "".join(json.loads(body)["choices"][0]["text"] for body in bodies)

    assert text_from(cluster) == text_from(plain)


def load(cluster, plain, rng, until):
    while time.monotonic() < until:
        prompt, options = draw_request(rng)
        if rng.random() < 0.2:
            check_http(cluster, plain, prompt, options["seed"], stream=rng.random() < 0.5)
        elif patience := rng.choice([1, 3, None]):
            check_cancelled(cluster, plain, prompt, options, patience)
        else:
            check_whole(cluster, plain, prompt, options)


@pytest.mark.soak
@pytest.mark.timeout(2 * 60 * MINUTES)
def test_memory_descriptors_and_blocks_stay_flat(granite):
    flags = {"ranks": 2, "kv_cache_tokens": 160, "faults": "no-record"}
    with (
        running_cluster(granite, **flags) as cluster,
        running_cluster(granite, plain=True, max_num_seqs=1, faults="no-record") as plain,
        ThreadPoolExecutor(12) as pool,
    ):
        processes = [psutil.Process(child.process.pid) for child in cluster.supervisor.children]
        readings = []
        for minute in range(MINUTES):
            until = time.monotonic() + 60
            rngs = (random.Random(12 * minute + client) for client in range(12))
            for job in [pool.submit(load, cluster, plain, rng, until) for rng in rngs]:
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
