"""Starts one node's processes, hears them, and notices that one is dead or frozen.

The router and each frontend are new interpreters. On Linux, ranks are forks of the fork server.
"""

import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import send_handle
from typing import Protocol

import psutil

from paceline.cluster.supervisor.child import child_name
from paceline.cluster.supervisor.fork_server import FORK, RUNNING, send_number
from paceline.proto.control_pb2 import (
    CAUSE_DIED,
    CAUSE_STALLED,
    Cause,
    Fault,
    Launch,
    Limits,
    Order,
    Report,
)

ENVIRONMENT = {
    "GRPC_VERBOSITY": "NONE",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
_POLL_SECONDS = 0.005
_ANSWER_SECONDS = 5
_MOST_SILENT_SECONDS = 20
_MOST_SILENT_WHILE_LOADING = 300  # opening a library on a slow disk holds the interpreter
_SECONDS_TO_DIE = 60


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def kill(self) -> None: ...

    def wait(self, timeout: float) -> int: ...


Spawn = Callable[[Connection], Process]
"""Starts a process that runs `child.main` on this end of a connection."""


class ClusterFailed(Exception):
    """The cluster cannot recover."""


def silence_seconds(limits: Limits) -> float:
    """After so long without a heartbeat, a rank or a node counts as lost."""
    return min(limits.step_seconds, _MOST_SILENT_SECONDS)


@dataclass
class Child:
    """Holds what the supervisor knows of one running process."""

    launch: Launch
    process: Process
    connection: Connection
    heard: float
    warm: bool = False

    @property
    def is_rank(self) -> bool:
        return self.launch.HasField("rank")

    @property
    def is_frontend(self) -> bool:
        return self.launch.HasField("frontend")

    @property
    def most_silent_seconds(self) -> float:
        if not (self.is_rank or self.is_frontend):
            return math.inf  # Nothing could take the router's place.
        if not self.warm:
            return _MOST_SILENT_WHILE_LOADING
        return silence_seconds(self.launch.limits) if self.is_rank else _MOST_SILENT_SECONDS

    def order(self, order: Order) -> None:
        with suppress(OSError):  # Its death is about to be reported.
            self.connection.send_bytes(order.SerializeToString())

    def read_report(self, now: float) -> Report:
        """Returns its next report, or its death as a fault if the connection has closed."""
        try:
            report = Report.FromString(self.connection.recv_bytes())
        except (EOFError, OSError):
            report = _fault(self, CAUSE_DIED, f"died ({self._manner_of_death()})")
        self.heard, self.warm = now, self.warm or report.warm
        return report

    def _manner_of_death(self) -> str:
        try:
            status = self.process.wait(_SECONDS_TO_DIE)
        except subprocess.TimeoutExpired:
            return "hung while exiting"
        return (signal.strsignal(-status) or "").lower() if status < 0 else f"status {status}"


class Children:
    """Holds the router and its frontends, if this node has them, and the current ranks."""

    def __init__(self, spawn: Spawn | None) -> None:
        self.all: list[Child] = []
        self._spawn, self._ranks = spawn, _RankSpawner()

    def start(self, launch: Launch) -> None:
        ours, theirs = Pipe()
        spawn = self._spawn or (self._ranks if launch.HasField("rank") else spawn_child)
        with theirs:
            self.all.append(Child(launch, spawn(theirs), ours, heard=time.monotonic()))
        with suppress(OSError):  # `reports` will tell of its death
            ours.send_bytes(launch.SerializeToString())
            if launch.router.HasField("http_socket"):
                send_handle(ours, launch.router.http_socket, self.all[-1].process.pid)

    def kill(self, *, router_too: bool = False) -> None:
        """Ends the ranks, or with `router_too` every process."""
        self.end([child for child in self.all if router_too or child.is_rank])
        if router_too:
            self._ranks.close()

    def end(self, doomed: list[Child]) -> None:
        """No child holds anything worth saving, and a frozen one would ignore a gentler signal."""
        self.all = [child for child in self.all if child not in doomed]
        for child in doomed:
            child.process.kill()
        for child in doomed:
            child.connection.close()
            try:
                child.process.wait(_SECONDS_TO_DIE)
            except subprocess.TimeoutExpired:
                raise ClusterFailed(f"{child_name(child.launch)} cannot be killed") from None

    def reports(self, seconds: float) -> Iterator[tuple[Child, Report]]:
        """Waits up to `seconds` for news. A child's death or silence comes as its fault."""
        ready = wait([child.connection for child in self.all], seconds)
        now = time.monotonic()
        for child in list(self.all):
            if child not in self.all:
                continue  # killed over an earlier report
            if child.connection in ready:
                yield child, child.read_report(now)
            elif now - child.heard > (limit := child.most_silent_seconds):
                yield child, _fault(child, CAUSE_STALLED, f"froze for {limit:g} s")


def _fault(child: Child, cause: Cause.ValueType, what: str) -> Report:
    description = f"{child_name(child.launch)} {what}"
    incarnation = child.launch.incarnation
    return Report(fault=Fault(incarnation=incarnation, cause=cause, description=description))


def spawn_child(connection: Connection, module: str = "child") -> subprocess.Popen[bytes]:
    # -P keeps the working directory off its import path. In a session of its own, Ctrl-C reaches
    # the supervisor alone.
    program = f"paceline.cluster.supervisor.{module}"
    return subprocess.Popen(
        [sys.executable, "-P", "-m", program, str(connection.fileno())],
        pass_fds=[connection.fileno()],
        stdin=subprocess.DEVNULL,
        env={**ENVIRONMENT, **os.environ},
        start_new_session=True,
    )


class _RankSpawner:
    """Forks ranks from a fork server, which it replaces if it has died."""

    def __init__(self) -> None:
        self._fork_server: _ForkServer | None = None

    def __call__(self, connection: Connection) -> Process:
        if sys.platform != "linux":  # macOS's libraries do not survive a fork
            return spawn_child(connection)
        if self._fork_server is None or self._fork_server.process.poll() is not None:
            self._fork_server = _ForkServer()
        return _Forked(self._fork_server, connection)

    def close(self) -> None:
        if self._fork_server:
            self._fork_server.process.kill()
            self._fork_server.process.wait()


class _ForkServer:
    """Talks to the fork server.

    Answers are futures, as the supervisor must not wait for its imports.
    """

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self.process = spawn_child(theirs, "fork_server")
        self._asked: deque[Future[int | None]] = deque()
        self._asking = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def ask(self, request: int, link: Connection | None = None) -> Future[int | None]:
        """The answer is None if the fork server has died."""
        answer = Future[int | None]()
        with self._asking:
            try:
                send_number(self._connection, request)
                if link:
                    send_handle(self._connection, link.fileno(), self.process.pid)
                self._asked.append(answer)
            except OSError:
                answer.set_result(None)
        return answer

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number = int(self._connection.recv_bytes())
                with self._asking:
                    self._asked.popleft().set_result(number)
        with self._asking:
            self._connection.close()
            for answer in self._asked:
                answer.set_result(None)


class _Forked:
    """Stands for a forked rank, or for the fork server until that has said which process it is."""

    def __init__(self, fork_server: _ForkServer, link: Connection) -> None:
        self._fork_server = fork_server
        self._status: int | None = None
        self._process: psutil.Process | None = None  # which never signals a reused pid
        self._forked = threading.Event()
        fork_server.ask(FORK, link).add_done_callback(self._note_fork)

    @property
    def pid(self) -> int:
        self._forked.wait()
        return (self._process or self._fork_server.process).pid

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            (self._process or self._fork_server.process).kill()

    def wait(self, timeout: float) -> int:
        give_up = time.monotonic() + timeout
        while self._status is None:
            if time.monotonic() > give_up:
                raise subprocess.TimeoutExpired("a rank", timeout)
            time.sleep(_POLL_SECONDS)
            self._status = self._poll()
        return self._status

    def _note_fork(self, answer: Future[int | None]) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pid) if (pid := answer.result()) else None
        self._forked.set()

    def _poll(self) -> int | None:
        if self._process is None:
            return self._fork_server.process.poll()
        try:
            status = self._fork_server.ask(self._process.pid).result(_ANSWER_SECONDS)
        except TimeoutError:
            self._fork_server.process.kill()  # it is frozen
            return None
        if status is not None:
            return None if status == RUNNING else status
        self._fork_server.process.wait()
        with suppress(psutil.NoSuchProcess):
            # Its main thread is a zombie before the others have ended, and freed its memory.
            lingers = (
                self._process.status() != psutil.STATUS_ZOMBIE or self._process.num_threads() > 1
            )
            if lingers and self._process.is_running():
                return None
        return -signal.SIGKILL  # as the fork server died
