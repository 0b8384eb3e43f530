"""Real clusters for the tests: processes, sockets and all."""

import asyncio
import json
import os
import re
import ssl
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from itertools import cycle, islice
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from paceline.cluster.client import AsyncClient, Client
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.cluster.supervisor.follower import Follower
from paceline.cluster.supervisor.leader import Supervisor
from tests.support.responses import join_responses
from tests.support.rigged_child import RiggedChild
from tests.support.shared_files import finished_lines, write_whole

PLAIN = {"ranks": 1, "threads": 1, "speculate": "off", "run_ahead": False, "prefix_cache": False}
PLAIN["enforce_eager"] = True
PACELINE = str(Path(sys.executable).with_name("paceline"))
# Without a context of ours, httpx reads the system's certificates at each call, which takes 20 ms.
_HTTP = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
_BYSTANDERS = [
    {"max_tokens": 380, "ignore_eos": True, "max_drafts": 0},
    {"max_tokens": 99, "temperature": 1, "seed": 4},
]


def usual_frontends():
    """pytest's --frontends sets this variable, which a server that a test starts reads too."""
    return int(os.environ.get("PACELINE_API_SERVER_COUNT", "1"))


def layout(name):
    """Turns a name such as "tp2", "tp3 ep" or "dp2 tp4" into flags. "one" is a lone rank."""
    sizes = {kind: int(size) for kind, size in re.findall(r"([td]p)(\d+)", name)}
    return {
        "tensor_parallel_size": sizes.get("tp", 1),
        "data_parallel_size": sizes.get("dp", 1),
        "enable_expert_parallel": "ep" in name.split(),
    }


def homes_in(name):
    return layout(name)["data_parallel_size"]


def wait_until(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.02)


def essence(response):
    """All of a response that the promise covers."""
    counts = response.usage.prompt_tokens, response.usage.completion_tokens
    return list(response.choices), list(response.prompt_logprobs), *counts


def record(cluster, send, requests):
    cluster.forget_logits()
    return send(requests), cluster.take_logits()


def assert_equals_plain(actual, expected):
    (replies, logits), (plain_replies, plain_logits) = actual, expected
    assert {history: logits.get(history) for history in plain_logits} == plain_logits
    assert list(map(essence, replies)) == list(map(essence, plain_replies))


class GreedyClient(Client):
    generate = partialmethod(Client.generate, temperature=0)
    stream = partialmethod(Client.stream, temperature=0)


@contextmanager
def bystander(cluster, plain):
    """Streams run one after another throughout. Each equals plain, and the cluster ends up clean.

    Yields the replies that have ended so far.
    """
    replies, running, done = [], threading.Event(), threading.Event()

    def keep_streaming():
        for options in cycle(_BYSTANDERS):
            stream = cluster.client.stream("The dog", **options)
            first = next(stream)
            running.set()
            replies.append(join_responses([first, *stream]))
            if done.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(keep_streaming)
        try:
            wait_until(lambda: running.is_set() or streaming.done())
            yield replies
        finally:
            done.set()
        streaming.result()
    expected = [essence(plain.client.generate("The dog", **each)) for each in _BYSTANDERS]
    assert list(map(essence, replies)) == list(islice(cycle(expected), len(replies)))
    cluster.assert_clean()


@contextmanager
def frozen_worker(cluster):
    """No step ends meanwhile, so a request cannot simply finish first."""
    worker = psutil.Process(cluster.supervisor.children[-1].process.pid)
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


class Cluster:
    def __init__(self, supervisor, folder):
        serving = supervisor.wait_until_serving()
        self.supervisor, self.folder = supervisor, folder
        self.address, self.url = serving.grpc_address, f"http://{serving.http_address}"
        self.client = GreedyClient(self.address)

    @property
    def frontends(self):
        """The processes that hold the clients' connections."""
        children = self.supervisor.frontends or self.supervisor.children[:1]
        return [psutil.Process(child.process.pid) for child in children]

    def replace_frontend(self, place):
        """Kills `frontends[place]`, and waits until its replacement serves."""
        count, victim = len(self.frontends), self.supervisor.frontends[place]
        victim.process.kill()
        wait_until(lambda: victim not in self.supervisor.frontends)
        wait_until(lambda: sum(each.warm for each in self.supervisor.frontends) == count)

    def get(self, path):
        return httpx.get(self.url + path, **_HTTP)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == name]
        values = [s.value for s in samples if labels.items() <= s.labels.items()]
        assert values, f"no metric {name}"
        return sum(values)

    def post(self, path, **body):
        return httpx.post(self.url + path, json=body, timeout=60, **_HTTP)

    def one_by_one(self, requests):
        return [self.client.generate(prompt, **options) for prompt, options in requests]

    def all_at_once(self, requests):
        async def send():
            async with AsyncClient(self.address) as client:
                calls = (client.generate(p, **{"temperature": 0, **o}) for p, o in requests)
                return await asyncio.gather(*calls)

        return asyncio.run(send())

    def set_scripts(self, scripts):
        write_whole(self.folder / "scripts", json.dumps(scripts))

    def kill_last_rank_after(self, steps):
        """Needs the fault `scripted-death`."""
        write_whole(self.folder / "die-after", str(steps))

    def forget_logits(self):
        (self.folder / "logits").unlink(missing_ok=True)

    def take_logits(self):
        """For each history picked from since the last call, the digests of its logits."""
        digests = defaultdict(set)
        taken = (self.folder / "logits").replace(self.folder / "taken")
        for history, logits in map(str.split, finished_lines(taken)):
            digests[history].add(logits)
        return dict(digests)

    def assert_clean(self):
        gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
        wait_until(lambda: not any(self.metric(f"vllm:{name}") for name in gauges))


@contextmanager
def running_cluster(
    model, *, plain=False, faults="", edit=lambda launch: None, followed=False, **flags
):
    """A rank has one thread unless `flags` say otherwise, as the tests share the cores.

    If it is `followed`, the second of its two nodes runs here too, with the same rigs.
    """
    flags = {"device": "cpu", "kv_cache_tokens": 4096, **(PLAIN if plain else {}), **flags}
    flags.setdefault("threads", 1)
    flags.setdefault("api_server_count", 1 if plain else usual_frontends())
    flags = {"grpc_port": 0, "http_port": 0, "log_level": "warning", **flags}

    def start(kind, **node):
        launches = plan_launches(str(model), settings := Settings(**flags, **node))
        for launch in launches:
            edit(launch)
        return stack.enter_context(kind(launches, settings, partial(RiggedChild, folder, faults)))

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (Path(folder) / "scripts").write_text("[]")
        if followed:
            start(Follower, node_index=1)
        cluster = Cluster(start(Supervisor), Path(folder))
        with cluster.client:
            yield cluster
