"""Minutes of every kind of request, with cancellations and preemption, leave nothing behind."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice

import psutil
import pytest

from paceline.cluster.client import PacelineError
from tests.support.clusters import running_cluster
from tests.support.features import draw_request

MINUTES = 15
WARM_UP_MINUTES = 3  # caches fill, and allocators find their level


def load(cluster, rng, until):
    while time.monotonic() < until:
        prompt, options = draw_request(rng)
        if rng.random() < 0.2:
            body = {"prompt": prompt, "max_tokens": 30, "stream": rng.random() < 0.5}
            assert cluster.post("/v1/completions", **body).is_success
            continue
        with suppress(PacelineError), closing(cluster.client.stream(prompt, **options)) as stream:
            list(islice(stream, rng.choice([1, 3, 1000])))


@pytest.mark.soak
@pytest.mark.timeout(2 * 60 * MINUTES)
def test_memory_descriptors_and_blocks_stay_flat(granite):
    flags = {"ranks": 2, "kv_cache_tokens": 160, "faults": "no-record"}
    with running_cluster(granite, **flags) as cluster, ThreadPoolExecutor(12) as pool:
        processes = [psutil.Process(child.process.pid) for child in cluster.supervisor.children]
        readings = []
        for minute in range(MINUTES):
            until = time.monotonic() + 60
            rngs = (random.Random(12 * minute + client) for client in range(12))
            for job in [pool.submit(load, cluster, rng, until) for rng in rngs]:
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
