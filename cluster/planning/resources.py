"""The cores and memory that this process may really use, inside a container too."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def share_cores(ranks: int, threads: int) -> list[list[int]]:
    """An equal share of the allowed cores for each rank, or no limits if there are too few."""
    cores = allowed_cores()
    share = len(cores) // ranks if ranks > 1 and len(cores) >= ranks * threads else 0
    return [cores[rank * share : (rank + 1) * share] for rank in range(ranks)]


def usable_cores(root: Path = Path("/")) -> int:
    limits = [len(allowed_cores()) or os.cpu_count() or 1]
    for folder in _control_groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if len(numbers := _read_numbers(folder, names)) == 2 and numbers[0] > 0:
                # Rounded down: a throttled thread would stall all the others.
                limits.append(max(numbers[0] // numbers[1], 1))
    return min(limits)


def usable_memory(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().available]
    for folder in _control_groups(root, "memory"):
        limits += _read_numbers(folder, ["memory.max"])
        limits += _read_numbers(folder, ["memory.limit_in_bytes"])
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and all their parents, under cgroups v1 and v2."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for folder in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / controllers / folder


def _read_numbers(folder: Path, names: list[str]) -> list[int]:
    """Empty if a file is missing or says "max"."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []
