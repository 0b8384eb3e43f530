"""A process that has imported a rank's libraries, and forks each rank of its node.

Importing torch takes about as long as loading a small model, and a restart would pay it each time.

Invariants: it has one thread and has opened no device, so it is safe to fork. It reaps a rank only
when asked, so until then the rank's pid is no other process's. Its ranks end when it does.
"""

import importlib
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from paceline.cluster.supervisor import child
from paceline.common.processes import on_parents_death

FORK, RUNNING = 0, 256  # any other request is a pid, and any other answer to one an exit status


def send_number(connection: Connection, number: int) -> None:
    connection.send_bytes(b"%d" % number)


def _fork(supervisor: Connection) -> int:
    with Connection(recv_handle(supervisor)) as link:
        if not (pid := os.fork()):
            supervisor.close()
            child.main(link)
        return pid


def _reap(pid: int) -> int:
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else RUNNING


def main(supervisor: Connection) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as in a child
    on_parents_death(signal.SIGKILL)
    with suppress(Exception):  # each rank meets the error again, and can report it
        importlib.import_module("paceline.worker.rank")
    with suppress(EOFError, ConnectionError):
        while True:
            request = int(supervisor.recv_bytes())
            send_number(supervisor, _fork(supervisor) if request == FORK else _reap(request))
    os._exit(0)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
