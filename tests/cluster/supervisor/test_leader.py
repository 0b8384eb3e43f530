"""The order in which the leader starts its children, who are played by the test."""

from multiprocessing.connection import Connection
from os import dup
from queue import SimpleQueue
from unittest.mock import Mock

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.cluster.supervisor.leader import Supervisor
from paceline.proto.control_pb2 import Launch, Report
from tests.support.nvidia import pretend_gpus


def test_a_gpus_ranks_start_once_the_codec_has_its_memory(higgs, monkeypatch):
    pretend_gpus(monkeypatch, 1)
    started, others_by_then = SimpleQueue(), []

    def spawn(connection):
        started.put(Connection(dup(connection.fileno())))
        return Mock()

    def count_others():
        others_by_then.append(started.qsize())

    launches = plan_launches(str(higgs), Settings())
    with Supervisor(launches, Settings(), spawn, on_listening=count_others):
        router = started.get(timeout=60)
        router.send_bytes(Report(listening=True).SerializeToString())
        rank = started.get(timeout=60)
        assert Launch.FromString(rank.recv_bytes()).rank.HasField("gpu")
    assert others_by_then == [0]
