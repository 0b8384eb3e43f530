"""`paceline serve` as a process of its own, started as a person or a pod would."""

import os
import re
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.clusters import PACELINE, wait_until

FREE_PORTS = ["--grpc-port", "0", "--http-port", "0"]
SECRET = "sixteen characters or more"


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def two_nodes():
    return {"nodes": 2, "leader": f"127.0.0.1:{free_port()}", "cluster_secret": SECRET}


def _age(process):
    return process.create_time(), process.pid


class Server:
    def __init__(self, process, log):
        self.process, self._log, self.seen = process, log, {process}

    def children(self, count):
        """The router, if the node has one, then its ranks."""
        wait_until(lambda: len(self._router_and_ranks()) == count)
        self.seen.update(self.process.children(recursive=True))
        return self._router_and_ranks()

    @property
    def frontends(self):
        """Those that have processes of their own, which start after the router."""
        return self._running("child")[1:]

    @property
    def keepers(self):
        return [
            each for fork_server in self._running("fork_server") for each in fork_server.children()
        ]

    def _router_and_ranks(self):
        found = self._running("child")[:1]
        for fork_server in self._running("fork_server"):
            with suppress(psutil.NoSuchProcess):
                # A keeper stands for its rank while it loads.
                for forked in sorted(fork_server.children(), key=_age):
                    found += forked.children() or [forked]
        return found

    def _running(self, module):
        """One that has been forked and has yet to start its program runs no module."""
        found = []
        for child in sorted(self.process.children(), key=_age):
            with suppress(psutil.NoSuchProcess):
                if f"paceline.cluster.supervisor.{module}" in child.cmdline():
                    found.append(child)
        return found

    def wait_until_ready(self):
        ready = re.fullmatch(
            r"ready: gRPC on (\S+), HTTP on (\S+)\n", self.process.stdout.readline()
        )
        assert ready, self.log
        self.address, self.url = ready[1], f"http://{ready[2]}"

    @property
    def log(self):
        return self._log.read_text()

    def status(self):
        return self.process.wait(120)


@contextmanager
def serve(model, *flags, prefix=(), **environment):
    """It must have ended by the end of the block, and nothing may outlive it."""
    with tempfile.TemporaryDirectory() as runtime, (log := Path(runtime, "log")).open("w") as file:
        process = psutil.Popen(
            [*prefix, PACELINE, "serve", str(model), *FREE_PORTS, *map(str, flags)],
            stdout=subprocess.PIPE,
            stderr=file,
            text=True,
            env={**os.environ, "TMPDIR": runtime, **environment},
            start_new_session=True,
        )
        server = Server(process, log)
        try:
            yield server
            wait_until(lambda: all(map(is_gone, server.seen)), 30)
            assert not [name for name in os.listdir(runtime) if name.startswith("paceline")]
        finally:
            print(server.log)
            for each in server.seen:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
