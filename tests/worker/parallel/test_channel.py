import threading

import zmq

from paceline.proto.control_pb2 import Launch
from paceline.proto.wire_pb2 import Ready
from paceline.worker.parallel.channel import Channel


def test_a_connection_between_nodes_is_probed_and_its_loss_is_told(monkeypatch):
    opened, open_socket = [], zmq.Context.socket

    def open_and_keep(context, kind, **options):
        opened.append(open_socket(context, kind, **options))
        return opened[-1]

    monkeypatch.setattr(zmq.Context, "socket", open_and_keep)
    launch, lost = Launch(network={"key": zmq.curve_keypair()[1]}), threading.Event()
    worker = Channel(launch, "tcp://127.0.0.1:*", listens=True)
    rank_zero = Channel(launch, f"tcp://127.0.0.1:{worker.port}", listens=False, on_loss=lost.set)
    worker.send(Ready(device_kind="cpu"))
    assert rank_zero.receive(Ready).device_kind == "cpu"
    assert [end.getsockopt(zmq.TCP_KEEPALIVE) for end in opened[:2]] == [1, 1]
    assert not lost.is_set()
    worker.close()
    assert lost.wait(60)
    rank_zero.close()
