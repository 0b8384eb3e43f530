"""Chooses the device, and how many ranks run on it."""

from dataclasses import dataclass

from paceline.cluster.planning.gpus import Gpu, find_gpus
from paceline.cluster.planning.host import (
    NumaNode,
    numa_nodes,
    share_cores,
    usable_cores,
    usable_memory,
)
from paceline.cluster.planning.settings import MOST_RANKS, DeviceKind, Settings
from paceline.common.errors import StartupError


@dataclass(frozen=True)
class Hardware:
    """Says what a cluster's ranks run on. Every node has the same."""

    own_ranks: int  # on each node
    nodes: int = 1
    gpu: Gpu | None = None  # each rank's; None is the CPU
    numa: tuple[NumaNode, ...] = ()  # each own rank's, if they are bound

    @property
    def ranks(self) -> int:
        return self.own_ranks * self.nodes

    @property
    def device(self) -> DeviceKind:
        return DeviceKind.CUDA if self.gpu else DeviceKind.CPU

    def usable_threads(self) -> int:
        """Returns each rank's share. A step waits for its slowest rank, so all get the same."""
        return min([max(usable_cores() // self.own_ranks, 1), *(len(n.cores) for n in self.numa)])

    def usable_host_bytes(self) -> int:
        """Returns each rank's share."""
        return min([usable_memory() // self.own_ranks, *(n.available_bytes for n in self.numa)])

    def cores(self, threads: int) -> list[list[int]]:
        """Returns the cores to which each rank is bound, or none for one that is not."""
        return [list(node.cores) for node in self.numa] or share_cores(self.own_ranks, threads)


def usable_gpus(settings: Settings) -> list[Gpu]:
    """Returns none if the ranks are to run on the CPU."""
    gpus = [] if settings.device is DeviceKind.CPU else find_gpus()
    if settings.device is DeviceKind.CUDA and not gpus:
        raise StartupError("--device cuda: the NVIDIA driver is missing, or shows no GPU")
    return gpus


def ranks_on_each_node(settings: Settings) -> int:
    """Returns 0 if the flags give no number."""
    if settings.asked_ranks > MOST_RANKS:
        raise StartupError(f"-tp times -dp is {settings.asked_ranks}, and the most is {MOST_RANKS}")
    asked, odd = divmod(settings.asked_ranks, settings.nodes)
    if odd:
        raise StartupError(
            f"{_as_spelled(settings)} counts all the nodes' ranks, "
            f"and is not a multiple of --nodes {settings.nodes}"
        )
    return asked


def _as_spelled(settings: Settings) -> str:
    ranks, has_sizes = (
        settings.asked_ranks,
        settings.tensor_parallel_size or settings.data_parallel_size,
    )
    return f"-tp times -dp, {ranks}," if has_sizes else f"--ranks {ranks}"


def choose_hardware(settings: Settings) -> Hardware:
    if settings.ranks == "numa":
        if usable_gpus(settings):
            raise StartupError("--ranks numa is for CPUs, and there is a GPU; add --device cpu")
        numa = numa_nodes()
        return Hardware(len(numa), settings.nodes, numa=numa)
    asked = ranks_on_each_node(settings)
    if not (gpus := usable_gpus(settings)):
        return Hardware(asked or 1, settings.nodes)
    if asked > len(gpus):
        raise StartupError(
            f"{_as_spelled(settings)} is more than the {len(gpus)} GPU(s) here, "
            "and each needs its own"
        )
    used = gpus[: asked or None]
    if len(names := sorted({gpu.name for gpu in used})) > 1:
        raise StartupError(
            f"the GPUs differ ({', '.join(names)}), so replies would depend on their home; "
            "choose one kind with CUDA_VISIBLE_DEVICES"
        )
    return Hardware(len(used), settings.nodes, min(used, key=lambda gpu: gpu.memory_bytes))
