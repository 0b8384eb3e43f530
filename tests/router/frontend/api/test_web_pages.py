"""`Origin` and `Host`, on the port that answers while the model downloads, which needs no model."""

import socket

import httpx
import pytest

from paceline.common.errors import StartupError
from paceline.proto.control_pb2 import RouterRole
from paceline.router.frontend.early_http import EarlyHttp

PAGE = "https://app.example"
LOCAL = [
    *("localhost", "LocalHost:8000", "localhost.:80", "127.0.0.1:8000", "127.8.9.10", "0.0.0.0:1"),
    *("[::1]", "[::1]:8000", "[0:0:0:0:0:0:0:1]", "[::ffff:127.0.0.1]:1"),
]
FOREIGN = [
    *("other.example", "other.example:8000", "localhost.other.example", "127.0.0.1.other.example"),
    *("notlocalhost", "localhost@other.example", "other.example/localhost", "localhost:x"),
    *("192.0.2.1", "[2001:db8::1]:8000", "*", ""),
]


@pytest.fixture(scope="module")
def http():
    with httpx.Client(trust_env=False) as client:
        yield client


def admitted(http, header, values, **role):
    with EarlyHttp(RouterRole(**{"host": "127.0.0.1", **role})) as early:
        url = f"http://127.0.0.1:{early.socket.getsockname()[1]}/live"
        statuses = {each: http.get(url, headers={header: each}).status_code for each in values}
    assert set(statuses.values()) <= {200, 403}
    return [each for each in values if statuses[each] == 200]


def test_loopback_answers_only_to_its_own_names(http):
    assert admitted(http, "host", LOCAL + FOREIGN) == LOCAL


def test_more_names_can_be_allowed(http):
    allowed = ["LLM.example.:8443", "*.tunnel.example", "2001:db8::2"]
    named = ["llm.example", "llm.EXAMPLE.:1", "a.tunnel.example", "[2001:db8::2]:1", "localhost"]
    others = ["a.llm.example", "atunnel.example", *FOREIGN]
    assert admitted(http, "host", named + others, allowed_hosts=allowed) == named
    assert admitted(http, "host", FOREIGN, allowed_hosts=["*"]) == FOREIGN
    with pytest.raises(StartupError, match=r"--allowed-hosts https://llm\.example: a host is"):
        EarlyHttp(RouterRole(host="127.0.0.1", allowed_hosts=["https://llm.example"]))


def test_on_every_address_any_name_goes_but_no_page(http):
    """A sidecar or a forwarded port brings the service's name over loopback."""
    assert admitted(http, "host", FOREIGN, host="0.0.0.0") == FOREIGN
    assert not admitted(http, "origin", [PAGE], host="0.0.0.0")


def test_only_listed_pages_may_call(http):
    listed = [PAGE, "HTTPS://APP.example", "http://[::1]:3000"]
    others = ["null", "", "http://app.example", f"{PAGE}:8443", f"{PAGE}.x", "http://localhost"]
    assert not admitted(http, "origin", listed + others)
    origins = [f"{PAGE}:443", "http://[::1]:3000"]
    assert admitted(http, "origin", listed + others, allowed_origins=origins) == listed
    assert admitted(http, "origin", others, allowed_origins=["*"]) == others


def test_a_preflight_is_answered_for_a_listed_page_and_refused_for_another(http):
    with EarlyHttp(RouterRole(host="127.0.0.1", allowed_origins=[PAGE])) as early:
        url, asks = f"http://{early.address}/v1/messages", {"access-control-request-method": "POST"}
        listed = http.options(url, headers={"origin": PAGE, **asks})
        other = http.options(url, headers={"origin": "https://other.example", **asks})
    assert (listed.status_code, listed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert (other.status_code, other.json()["type"]) == (403, "error")
    assert not {"access-control-allow-origin", "retry-after"} & set(other.headers)


def test_a_load_balancers_probe_needs_no_host():
    with (
        EarlyHttp(RouterRole(host="127.0.0.1")) as early,
        socket.create_connection(early.socket.getsockname()) as probe,
    ):
        probe.sendall(b"GET /live HTTP/1.0\r\n\r\n")
        assert probe.makefile("rb").readline().split()[1] == b"200"
