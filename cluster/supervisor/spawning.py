"""The ways to start a child: as a new interpreter, or as a fork of the nursery."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Protocol

import psutil

from paceline.cluster.supervisor.nursery import FORK, RUNNING, send_number

ENVIRONMENT = {
    "GRPC_VERBOSITY": "NONE",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
_POLL_SECONDS = 0.005
_ANSWER_SECONDS = 5


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def kill(self) -> None: ...

    def wait(self, timeout: float) -> int: ...


Spawn = Callable[[Connection], Process]
"""Starts a process that runs `child.main` on this end of a connection."""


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


class RankSpawner:
    """Forks ranks from a nursery, which it replaces if it has died."""

    def __init__(self) -> None:
        self._nursery: _Nursery | None = None

    def __call__(self, connection: Connection) -> Process:
        if sys.platform != "linux":  # macOS's libraries do not survive a fork
            return spawn_child(connection)
        if self._nursery is None or self._nursery.process.poll() is not None:
            self._nursery = _Nursery()
        return _Forked(self._nursery, connection)

    def close(self) -> None:
        if self._nursery:
            self._nursery.process.kill()
            self._nursery.process.wait()


class _Nursery:
    """Its answers come as futures, as the supervisor must not wait while it imports."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self.process = spawn_child(theirs, "nursery")
        self._asked: deque[Future[int | None]] = deque()
        self._asking = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def ask(self, request: int, link: Connection | None = None) -> Future[int | None]:
        """The answer is None if the nursery has died."""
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
    """Until its fork is known of, the nursery stands for it."""

    def __init__(self, nursery: _Nursery, link: Connection) -> None:
        self._nursery = nursery
        self._status: int | None = None
        self._process: psutil.Process | None = None  # which never signals a reused pid
        self._forked = threading.Event()
        nursery.ask(FORK, link).add_done_callback(self._note_fork)

    @property
    def pid(self) -> int:
        self._forked.wait()
        return (self._process or self._nursery.process).pid

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            (self._process or self._nursery.process).kill()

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
            return self._nursery.process.poll()
        try:
            status = self._nursery.ask(self._process.pid).result(_ANSWER_SECONDS)
        except TimeoutError:
            self._nursery.process.kill()  # it is frozen
            return None
        if status is not None:
            return None if status == RUNNING else status
        self._nursery.process.wait()
        with suppress(psutil.NoSuchProcess):
            # Its main thread is a zombie before the others have ended, and freed its memory.
            lingers = (
                self._process.status() != psutil.STATUS_ZOMBIE or self._process.num_threads() > 1
            )
            if lingers and self._process.is_running():
                return None
        return -signal.SIGKILL  # as the nursery died
