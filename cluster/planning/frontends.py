"""Decides how many frontends a server has."""

import math
import sys

from paceline.cluster.planning.hardware import Hardware
from paceline.cluster.planning.host import usable_cores
from paceline.cluster.planning.settings import Settings
from paceline.common.errors import StartupError

# The chart's requests repeat these three.
_GPUS_PER_FRONTEND, _FEWEST, _MOST = 2, 2, 16
_CORES_PER_GPU, _ROUTER_CORES = 2, 1


def count_frontends(settings: Settings, hardware: Hardware, *, speaks: bool) -> int:
    """Returns 1 for a single frontend inside the router's process.

    A CPU's ranks want every core, and make tokens more slowly than one frontend can send them. Each
    frontend of a speech model has a codec, which takes memory from the ranks.
    """
    if asked := settings.api_server_count:
        if asked > 1 and sys.platform != "linux":
            raise StartupError("--api-server-count above 1 needs Linux, to share gRPC's port")
        return asked
    if speaks or not hardware.gpu:
        return 1
    spare_cores = usable_cores() - _CORES_PER_GPU * hardware.own_ranks - _ROUTER_CORES
    return max(min(frontends_for(hardware.ranks), spare_cores), 1)


def frontends_for(gpus: int) -> int:
    """Returns the default number, on a node that has cores to spare."""
    return min(max(math.ceil(gpus / _GPUS_PER_FRONTEND), _FEWEST), _MOST)
