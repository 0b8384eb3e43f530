"""One node's processes: starting them, hearing them, and noticing that one is dead or frozen."""

import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import send_handle

from paceline.cluster.supervisor.child import child_name
from paceline.cluster.supervisor.spawning import Process, RankSpawner, Spawn, spawn_child
from paceline.proto.control_pb2 import CAUSE_DIED, CAUSE_STALLED, Fault, Launch, Limits, Report

_MOST_SILENT_SECONDS = 20
_MOST_SILENT_WHILE_LOADING = 300  # opening a library on a slow disk holds the interpreter
_SECONDS_TO_DIE = 60


class ClusterFailed(Exception):
    """It cannot recover."""


def silence_seconds(limits: Limits) -> float:
    """After so long without a heartbeat, a rank or a node counts as lost."""
    return min(limits.step_seconds, _MOST_SILENT_SECONDS)


@dataclass
class Child:
    launch: Launch
    process: Process
    connection: Connection
    heard: float = field(default_factory=time.monotonic)
    warm: bool = False

    @property
    def is_rank(self) -> bool:
        return self.launch.HasField("rank")


class Children:
    def __init__(self, spawn: Spawn | None) -> None:
        self.all: list[Child] = []
        self._spawn, self._ranks = spawn, RankSpawner()

    def start(self, launch: Launch) -> None:
        ours, theirs = Pipe()
        spawn = self._spawn or (self._ranks if launch.HasField("rank") else spawn_child)
        with theirs:
            self.all.append(Child(launch, spawn(theirs), ours))
        with suppress(OSError):  # `reports` will tell of its death
            ours.send_bytes(launch.SerializeToString())
            if launch.router.HasField("http_socket"):
                send_handle(ours, launch.router.http_socket, self.all[-1].process.pid)

    def kill(self, *, router_too: bool = False) -> None:
        """No child holds anything worth saving, and a frozen one would ignore a gentler signal."""
        doomed = [child for child in self.all if router_too or child.is_rank]
        self.all = [child for child in self.all if child not in doomed]
        for child in doomed:
            child.process.kill()
        for child in doomed:
            child.connection.close()
            try:
                child.process.wait(_SECONDS_TO_DIE)
            except subprocess.TimeoutExpired:
                raise ClusterFailed(f"{child_name(child.launch)} cannot be killed") from None
        if router_too:
            self._ranks.close()

    def reports(self, seconds: float) -> Iterator[tuple[Child, Report]]:
        """Waits up to `seconds` for news. A child's death or silence comes as its fault."""
        ready = wait([child.connection for child in self.all], seconds)
        now = time.monotonic()
        for child in list(self.all):
            if child not in self.all:
                continue  # killed over an earlier report
            limit = silence_seconds(child.launch.limits)
            limit = limit if child.warm else _MOST_SILENT_WHILE_LOADING
            if child.connection in ready:
                report = self._read(child)
                child.heard, child.warm = now, child.warm or report.warm
                yield child, report
            elif child.is_rank and now - child.heard > limit:
                yield child, _fault(child, Fault(cause=CAUSE_STALLED), f"froze for {limit:g} s")

    @staticmethod
    def _read(child: Child) -> Report:
        try:
            return Report.FromString(child.connection.recv_bytes())
        except (EOFError, OSError):
            how = "hung while exiting"
            with suppress(subprocess.TimeoutExpired):
                status = child.process.wait(_SECONDS_TO_DIE)
                how = (
                    (signal.strsignal(-status) or "").lower() if status < 0 else f"status {status}"
                )
            return _fault(child, Fault(cause=CAUSE_DIED), f"died ({how})")


def _fault(child: Child, fault: Fault, what: str) -> Report:
    fault.incarnation = child.launch.incarnation
    fault.description = f"{child_name(child.launch)} {what}"
    return Report(fault=fault)
