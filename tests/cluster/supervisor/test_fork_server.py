"""Ranks forked from the fork server, as a real server starts them."""

import signal
import subprocess
import sys
from functools import partial

import psutil

from paceline.cluster.client import Client
from paceline.cluster.supervisor.children import ENVIRONMENT
from tests.support.clusters import essence
from tests.support.faults import mixed_requests, stream_through
from tests.support.servers import is_gone, serve

REQUESTS = mixed_requests(1, 300)


def test_importing_a_rank_leaves_a_process_safe_to_fork():
    script = "import os, paceline.worker.rank, torch; "
    script += "print(len(os.listdir('/proc/self/task')), torch.cuda.is_initialized())"
    assert subprocess.check_output([sys.executable, "-c", script], env=ENVIRONMENT) == b"1 False\n"


def test_a_stream_outlives_a_rank_and_then_the_fork_server_itself(granite, plain):
    expected = list(map(essence, plain.one_by_one(REQUESTS)))
    with serve(granite, "--ranks", 2) as server:
        server.wait_until_ready()
        _, *ranks = server.children(3)
        fork_server = psutil.Process(ranks[0].ppid())
        with Client(server.address) as client:
            for victim in ranks[1], fork_server:
                assert not is_gone(fork_server)
                _, *ranks = server.children(3)
                kill = partial(victim.send_signal, signal.SIGKILL)
                assert stream_through(client, REQUESTS, kill, 1) == expected
                assert client.generate([5], max_tokens=1).choices
                assert all(map(is_gone, ranks))
        assert "rank 1 died (killed)" in server.log
        assert server.log.count("restarting the ranks") == 2
        server.children(3)
        server.process.terminate()
        assert server.status() == 0
