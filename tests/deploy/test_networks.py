"""Two nodes, each in a network namespace of the test's own, joined by one cable."""

import ctypes
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support.clusters import wait_until
from tests.support.servers import SECRET, serve

pytestmark = pytest.mark.deploy

ADDRESSES = "192.0.2.1", "192.0.2.2"
SAMPLED = {"max_tokens": 480, "ignore_eos": True, "temperature": 1, "seed": 3, "n": 2}


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def spaces():
    if os.geteuid():
        pytest.skip("making network namespaces needs root")
    names = [f"paceline-{os.getpid()}-{index}" for index in range(2)]
    for name in names:
        ip(f"netns add {name}")
    try:
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")


def enter(name):
    """Moves the calling thread alone."""
    with Path("/run/netns", name).open() as space:
        assert ctypes.CDLL(None).setns(space.fileno(), 0) == 0


def listeners(name):
    table = subprocess.check_output(["ip", "netns", "exec", name, "ss", "-Hltn"], text=True)
    hosts = (line.split()[3].rpartition(":")[0].strip("[]") for line in table.splitlines())
    return {host.removeprefix("::ffff:") for host in hosts}


def test_two_nodes_equal_one_rank_through_a_partition_that_heals(granite, plain, spaces):
    expected = [list(c.token_ids) for c in plain.client.generate("The dog", **SAMPLED).choices]

    def node(index):
        group = {"LWS_GROUP_SIZE": "2", "LWS_LEADER_ADDRESS": ADDRESSES[0]}
        group |= {"LWS_WORKER_INDEX": str(index), "PACELINE_CLUSTER_SECRET": SECRET}
        prefix = ["ip", "netns", "exec", spaces[index]]
        return serve(granite, "--step-timeout", 5, prefix=prefix, **group)

    def partition():
        ip(f"-n {spaces[1]} link set cable down")
        wait_until(lambda: "waiting for nodes" in leader.log.partition("restarting")[2])
        (keeper,) = follower.keepers
        wait_until(lambda: not keeper.children())
        assert httpx.get(f"{leader.url}/health", trust_env=False).text == "restarting\n"
        ip(f"-n {spaces[1]} link set cable up")

    def stream(fault):
        body = {"prompt": "The dog", "stream": True, "return_token_ids": True, **SAMPLED}
        url, tokens, faults = f"{leader.url}/v1/completions", [[], []], [fault]
        with httpx.stream("POST", url, json=body, timeout=200, trust_env=False) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    (choice,) = json.loads(line[6:])["choices"]
                    tokens[choice["index"]] += choice["token_ids"]
                    if faults:
                        faults.pop()()
        return tokens

    inside = ThreadPoolExecutor(1, initializer=enter, initargs=spaces[:1])
    with inside, node(1) as follower, node(0) as leader:
        leader.wait_until_ready()
        assert listeners(spaces[0]) == {"127.0.0.1", ADDRESSES[0]}
        assert listeners(spaces[1]) == {ADDRESSES[1]}
        assert inside.submit(stream, partition).result() == expected
        leader.children(2), follower.children(1)
        assert inside.submit(stream, follower.process.terminate).result() == expected
        assert (leader.status(), follower.status()) == (0, 0)
