"""A cluster's child with the tests' additions and any faults asked for.

Children are forked from a server that has already imported torch, which saves seconds each.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest.mock import patch

from paceline.cluster.supervisor import child
from paceline.cluster.supervisor.spawning import ENVIRONMENT
from tests.support.rigged_router import ROUTER_FAULTS, rig_router


@cache
def fork_server():
    context = multiprocessing.get_context("forkserver")
    modules = "worker.rank", "router.process", "router.frontend.server"
    context.set_forkserver_preload([f"paceline.{name}" for name in modules])
    with patch.dict(os.environ, ENVIRONMENT):
        multiprocessing.forkserver.ensure_running()
    return context


class RiggedChild:
    def __init__(self, folder, faults, connection):
        arguments = Path(folder), faults.split(), {**ENVIRONMENT, **os.environ}, connection
        self._process = fork_server().Process(target=main, args=arguments, daemon=True)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def wait(self, timeout):
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("a child", timeout)
        return self._process.exitcode


def _share_the_cores(role):
    """A rank expects its cores to itself, but here it has other tests' processes beside it.

    Bound to a core, it would wait behind them, and its peers would spin meanwhile. The batch policy
    is what a rank gives itself when it knows that it will use Gloo, which a rig may force on it.
    """
    if not role.HasField("memory_node"):
        role.ClearField("cores")
    if sys.platform == "linux":
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def main(folder, faults, environment, connection):
    os.environ.update(environment)

    def run_rigged(launch, *link, run=child.run):
        if launch.HasField("rank"):
            from tests.support.rigged_rank import rig

            _share_the_cores(launch.rank)
            rig(folder, [fault for fault in faults if fault not in ROUTER_FAULTS])
        elif child.is_router(launch):
            link = rig_router(folder, faults, launch, *link)
        run(launch, *link)

    child.run = run_rigged
    child.main(connection)
