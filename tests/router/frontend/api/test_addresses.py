import socket

import pytest

from paceline.router.frontend.ports import listen, resolve


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_every_address_means_ipv4_too():
    with listen("::", 0, "--http-port") as server:
        socket.create_connection(("127.0.0.1", server.getsockname()[1])).close()
        assert server.family == socket.AF_INET6


def test_every_address_on_a_machine_without_ipv6(monkeypatch):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
    assert resolve("::") == (socket.AF_INET, "0.0.0.0")
