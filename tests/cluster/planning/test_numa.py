"""`--ranks numa`, on a made-up topology."""

import os
from functools import partial
from pathlib import Path

import pytest

from paceline.cluster.planning import hardware
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.host import numa_nodes
from paceline.cluster.planning.settings import Settings
from paceline.common.errors import StartupError
from tests.support.clusters import essence, running_cluster
from tests.support.commands import assert_refused, run
from tests.support.nvidia import pretend_gpus

GIB = 1 << 20  # in kB
# Two sockets with their hyperthreads, memory with no cores, and cores with no memory.
MACHINE = {0: ("0-3,8-11", 8 * GIB), 2: ("4-7,12-15", 2 * GIB), 3: ("", 64 * GIB), 4: ("16", 0)}


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    def make(nodes=MACHINE, cores=range(17), memory="0-4"):
        with_memory = ",".join(str(number) for number, (_, size) in nodes.items() if size)
        files = {"sys/devices/system/node/has_memory": with_memory}
        files["proc/self/status"] = f"Name:\tpython\nMems_allowed_list:\t{memory}"
        for number, (own, size) in nodes.items():
            sizes = {"MemFree": size // 2, "Active(file)": size // 4, "Inactive(file)": size // 4}
            lines = (f"Node {number} {name}: {value:>12} kB" for name, value in sizes.items())
            files[f"sys/devices/system/node/node{number}/cpulist"] = own
            files[f"sys/devices/system/node/node{number}/meminfo"] = "\n".join(lines)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(hardware, "numa_nodes", partial(numa_nodes, tmp_path))
        if cores:
            monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cores))
            monkeypatch.setattr(hardware, "usable_cores", lambda: len(cores))

    return make


def roles(model, **flags):
    _, *ranks = plan_launches(str(model), Settings(device="cpu", ranks="numa", **flags))
    return [(each.rank.memory_node, list(each.rank.cores), each.rank.threads) for each in ranks]


def test_each_node_with_cores_and_memory_gets_a_rank(granite, pretend):
    pretend()
    first, second = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
    assert roles(granite) == [(0, first, 8), (2, second, 8)]
    assert roles(granite, threads=3) == [(0, first, 3), (2, second, 3)]


def test_a_container_has_only_its_own_cores_and_memory(granite, pretend):
    pretend(cores=[1, 2, 3, 4])
    assert roles(granite) == [(0, [1, 2, 3], 1), (2, [4], 1)]
    pretend(memory="2-3", cores=[1, 4, 5])
    assert roles(granite) == [(2, [4, 5], 2)]
    pretend(memory="3")
    with pytest.raises(StartupError, match="no NUMA node has both cores and memory"):
        roles(granite)


def test_a_rank_must_fit_its_own_node(granite, pretend):
    pretend({0: ("0", 8 * GIB), 1: ("1", GIB // 4)})
    with pytest.raises(StartupError, match="does not fit"):
        roles(granite)


def test_what_is_refused(granite, tmp_path, monkeypatch):
    with pytest.raises(StartupError, match="shows no NUMA nodes"):
        numa_nodes(tmp_path)
    assert_refused(run("serve", granite, "--ranks", "nuna"), "--ranks nuna: .*'numa'")
    assert_refused(run("serve", granite, "--ranks", "0"), "--ranks 0: .*equal to 1")
    pretend_gpus(monkeypatch, 2)
    with pytest.raises(StartupError, match="add --device cpu"):
        plan_launches(str(granite), Settings(ranks="numa"))


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="Linux shows no NUMA")
def test_real_ranks_are_bound_and_equal_plain(granite, plain, pretend):
    """The second node is not there, as in a container that may not bind memory."""
    real = numa_nodes()[0]
    cores = real.cores[0], real.cores[-1]
    pretend({real.number: (str(cores[0]), GIB), 63: (str(cores[1]), GIB)}, None, "0-63")
    with running_cluster(granite, ranks="numa") as cluster:
        replies = (each.client.generate("The dog", logprobs=2) for each in (cluster, plain))
        assert essence(next(replies)) == essence(next(replies))
        ranks = [Path(f"/proc/{child.process.pid}") for child in cluster.supervisor.children[1:]]
        assert [os.sched_getaffinity(int(rank.name)) for rank in ranks] == [{c} for c in cores]
        bound = [f" bind:{real.number} " in (rank / "numa_maps").read_text() for rank in ranks]
    assert bound == [True, False]
