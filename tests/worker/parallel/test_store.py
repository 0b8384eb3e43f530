"""The rendezvous store between nodes, on loopback. tests/e2e/test_nodes.py has Gloo over it."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import timedelta

import pytest
import zmq
from torch.distributed import DistStoreError, HashStore, PrefixStore

from paceline.common import store
from paceline.common.network import secure
from paceline.common.store import StoreServer
from paceline.worker.parallel.rendezvous import SecureStore

HOST, SECRET = "127.0.0.1", zmq.curve_keypair()[1]
SHUT_OUT = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_DISCONNECTED
)


@pytest.fixture
def port():
    with closing(StoreServer(HOST, SECRET)) as server:
        yield server.port


@pytest.fixture
def ours(port):
    return SecureStore(HOST, port, SECRET)


def exercise(table):
    table.set("a", "1")
    table.set("empty", "")
    return [
        [table.get("a"), table.get("empty"), table.add("a", 4), table.add("new", -2)],
        [table.check(["a", "empty"]), table.check(["a", "absent"])],
        [table.compare_set(*each) for each in (("a", "5", "x"), ("a", "5", "y"))],
        [table.compare_set(*each) for each in (("b", "q", "x"), ("b", "", "z"))],
        [table.delete_key("a"), table.delete_key("a"), table.num_keys()],
    ]


def test_called_from_torchs_own_code_it_answers_as_torchs_store_does(ours):
    assert exercise(PrefixStore("p", ours)) == exercise(PrefixStore("p", HashStore()))


def test_a_thread_that_waits_holds_up_no_other_and_a_late_answer_is_dropped(ours):
    with pytest.raises(DistStoreError, match="silent"):
        ours.wait(["late"], timedelta(milliseconds=1))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ours.get, "late")
        ours.set("late", "here")
        assert waiting.result() == b"here"
    assert ours.add("count", 3) == 3


def test_its_sizes_are_bounded(ours, monkeypatch):
    monkeypatch.setattr(store, "MOST_KEYS", 2)
    monkeypatch.setattr(store, "MOST_TABLE_BYTES", 100)
    monkeypatch.setattr(store, "MOST_WAITING", 0)
    for key in "aab":
        ours.set(key, bytes(40))
    for key, size in ("c", 1), ("a", 60), ("a", store.MOST_FRAME_BYTES + 1):
        with pytest.raises(DistStoreError, match="at most"):
            ours.set(key, bytes(size))
    with pytest.raises(DistStoreError, match="may wait"):
        ours.get("c")
    assert ours.get("a") == bytes(40)


@pytest.mark.parametrize("secret", [None, zmq.curve_keypair()[1]], ids=["none", "another"])
def test_without_the_secret_nothing_is_read_or_written(port, secret):
    member = SecureStore(HOST, port, SECRET)
    member.set("address", "ours")
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.setsockopt(zmq.LINGER, 0)
        if secret:
            secure(stranger, secret, listens=False)
        with stranger.get_monitor_socket(SHUT_OUT) as events:
            stranger.connect(f"tcp://{HOST}:{port}")
            for request in [b"set", b"address", b"theirs"], [b"get", b"address"]:
                with suppress(zmq.Again):  # it has been shut out already
                    stranger.send_multipart(request, zmq.NOBLOCK)
            assert events.poll(60_000)
            stranger.disable_monitor()
        assert not stranger.poll(0)
    assert member.get("address") == b"ours"


def test_nor_in_the_old_protocol_that_has_no_handshake(port):
    member = SecureStore(HOST, port, SECRET)
    member.set("address", "ours")
    frames = b"\1\0" + b"\4\1set\x08\1address\7\0theirs" + b"\4\1get\x08\0address"
    heard = b""
    with socket.create_connection((HOST, port), 60) as stranger, suppress(ConnectionError):
        stranger.sendall(frames)
        while more := stranger.recv(100):
            heard += more
    assert b"done" not in heard
    assert member.get("address") == b"ours"
