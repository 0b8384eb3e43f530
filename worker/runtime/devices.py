"""What differs between a rank on a CPU and one on a GPU. The step loop is the same for both."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paceline.kernels.cpu.backend import CpuBackend
from paceline.kernels.interface.backend import Backend
from paceline.proto.control_pb2 import Launch
from paceline.worker.runtime.graphs import Capture

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Device:
    """A rank's processor or GPU, opened."""

    backend: Backend
    collectives: str = "gloo"
    capture: Capture | None = None
    # The bytes left for KV, once the most that each of these functions holds is kept back.
    spare_bytes: Callable[[Sequence[Callable[[], None]]], int] | None = None
    kind: str = "cpu"  # every instruction set gives the same bits
    synchronize: Callable[[], None] = lambda: None
    reduces_in_transit: bool = False  # its collectives gather and sum as quickly as they send


def open_cpu(launch: Launch) -> Device:
    if launch.limits.ranks > 1 and sys.platform == "linux":
        _settle_on_cores(launch)
    return Device(CpuBackend(launch.rank.threads))


def _settle_on_cores(launch: Launch) -> None:
    """Applies to Gloo's and the kernels' threads, which start later.

    Gloo's socket thread spins on a lock. If waking it preempts the lock's holder, each exchange
    costs most of a time slice; a thread under the batch policy never preempts on waking.
    """
    try:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        if launch.rank.cores:
            os.sched_setaffinity(0, launch.rank.cores)
    except OSError as error:
        logger.warning("exchanges will be slower, as scheduling cannot be set: %s", error)
