"""A cluster's child with the tests' additions and any faults asked for.

Children are forked from a server that has already imported torch, which saves seconds each.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
from functools import cache
from pathlib import Path
from unittest.mock import patch

from paceline.cluster.supervisor import child
from paceline.cluster.supervisor.children import ENVIRONMENT
from paceline.router.scheduling.leases import Leases
from paceline.router.scheduling.scheduler import Scheduler


@cache
def fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["paceline.worker.rank", "paceline.router.process"])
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


def main(folder, faults, environment, connection):
    os.environ.update(environment)
    if "keep-over-runs" in faults:
        faults.remove("keep-over-runs")
        Scheduler._is_over_run = staticmethod(lambda launch: False)

    if "keep-cache" in faults:
        faults.remove("keep-cache")
        Leases.empty_pools = lambda self, blocks: None

    def run_rigged(launch, *link, run=child.run):
        if launch.HasField("rank"):
            from tests.support.rigged_rank import rig

            rig(folder, faults)
        run(launch, *link)

    child.run = run_rigged
    child.main(connection)
