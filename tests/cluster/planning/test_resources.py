import os

import pytest

from paceline.cluster.planning.host import usable_cores, usable_memory

V1 = "3:cpu,cpuacct:/pod\n2:memory:/pod"


def make_root(root, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "350000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "200", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 2),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_cores_are_the_least_of_affinity_and_quotas(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert usable_cores(make_root(tmp_path, groups, files)) == cores


@pytest.mark.parametrize(
    ("groups", "name"), [("0::/", "memory.max"), (V1, "memory/pod/memory.limit_in_bytes")]
)
def test_memory_respects_a_container_limit(groups, name, tmp_path):
    assert usable_memory(make_root(tmp_path, groups, {name: "4096\n"})) == 4096
