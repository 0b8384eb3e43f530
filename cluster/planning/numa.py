"""The machine's NUMA nodes, as far as this process may use them."""

from dataclasses import dataclass
from pathlib import Path

from paceline.cluster.planning.resources import allowed_cores
from paceline.proto.system.errors import StartupError

_NODES = "sys/devices/system/node"
_AVAILABLE = "MemFree", "Active(file)", "Inactive(file)"  # the system gives up cached files


@dataclass(frozen=True)
class NumaNode:
    number: int
    cores: tuple[int, ...]
    available_bytes: int


def numa_nodes(root: Path = Path("/")) -> tuple[NumaNode, ...]:
    """Those with both cores and memory for us. A container may have been given only some."""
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


def _read_node(root: Path, number: int) -> NumaNode:
    folder = root / _NODES / f"node{number}"
    cores = _read_list((folder / "cpulist").read_text()) & set(allowed_cores())
    sizes = _read_fields(folder / "meminfo")
    kibibytes = sum(int(sizes[name].split()[0]) for name in _AVAILABLE)
    return NumaNode(number, tuple(sorted(cores)), 1024 * kibibytes)


def _read_fields(path: Path) -> dict[str, str]:
    """From lines such as `Node 0 MemFree: 12 kB`."""
    lines = (line.partition(":") for line in path.read_text().splitlines())
    return {name.rpartition(" ")[2]: value for name, _, value in lines}


def _read_list(text: str) -> set[int]:
    """Such as `0-3,8`."""
    bounds = (part.split("-") for part in text.strip().split(",") if part)
    return {number for each in bounds for number in range(int(each[0]), int(each[-1]) + 1)}
