"""Finds the cores, memory and NUMA nodes that this process may really use, in a container too."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from paceline.common.errors import StartupError

_NODES = "sys/devices/system/node"
_AVAILABLE = "MemFree", "Active(file)", "Inactive(file)"  # the system gives up cached files


@dataclass(frozen=True)
class NumaNode:
    number: int
    cores: tuple[int, ...]
    available_bytes: int


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def share_cores(ranks: int, threads: int) -> list[list[int]]:
    """Gives each rank an equal share of the allowed cores, or binds none if there are too few."""
    cores = allowed_cores()
    share = len(cores) // ranks if ranks > 1 and len(cores) >= ranks * threads else 0
    return [cores[rank * share : (rank + 1) * share] for rank in range(ranks)]


def usable_cores(root: Path = Path("/")) -> int:
    limits = [len(allowed_cores()) or os.cpu_count() or 1]
    for folder in _control_groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            match _read_numbers(folder, names):
                case [quota, period] if quota > 0:
                    # It is rounded down, as a throttled thread would stall all the others.
                    limits.append(max(quota // period, 1))
    return min(limits)


def usable_memory(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().available]
    for folder in _control_groups(root, "memory"):
        limits += _read_numbers(folder, ["memory.max"])
        limits += _read_numbers(folder, ["memory.limit_in_bytes"])
    return min(limits)


def numa_nodes(root: Path = Path("/")) -> tuple[NumaNode, ...]:
    """Returns the nodes with both cores and memory for us. A container may have only some."""
    try:
        numbers = _read_list((root / _NODES / "has_memory").read_text())
        if allowed := _read_fields(root / "proc/self/status").get("Mems_allowed_list"):
            numbers &= _read_list(allowed)
        nodes = [_read_node(root, number) for number in sorted(numbers)]
    except OSError as error:
        raise StartupError(f"--ranks numa: this system shows no NUMA nodes ({error})") from None
    if not (usable := tuple(node for node in nodes if node.cores)):
        raise StartupError("--ranks numa: no NUMA node has both cores and memory for this process")
    return usable


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's groups and all their parents, under cgroups v1 and v2."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for folder in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / controllers / folder


def _read_numbers(folder: Path, names: list[str]) -> list[int]:
    """Returns none if a file is missing or says "max"."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []


def _read_node(root: Path, number: int) -> NumaNode:
    folder = root / _NODES / f"node{number}"
    cores = _read_list((folder / "cpulist").read_text()) & set(allowed_cores())
    sizes = _read_fields(folder / "meminfo")
    kibibytes = sum(int(sizes[name].split()[0]) for name in _AVAILABLE)
    return NumaNode(number, tuple(sorted(cores)), 1024 * kibibytes)


def _read_fields(path: Path) -> dict[str, str]:
    """Reads lines such as `Node 0 MemFree: 12 kB`."""
    lines = (line.partition(":") for line in path.read_text().splitlines())
    return {name.rpartition(" ")[2]: value for name, _, value in lines}


def _read_list(text: str) -> set[int]:
    """Reads a list such as `0-3,8`."""
    bounds = (part.split("-") for part in text.strip().split(",") if part)
    return {number for each in bounds for number in range(int(each[0]), int(each[-1]) + 1)}
