"""Names may be added to what the user docs show, but none may go."""

import httpx
import pytest

from paceline import LLM
from paceline.cluster.client import Client
from tests.support import surface

RELEASED = surface.read_released()


def missing(released, present):
    gone = [owner for owner in released if owner not in present]
    return gone + [
        f"{owner}: {name}"
        for owner, names in released.items()
        for name in names
        if owner in present and name not in present[owner]
    ]


@pytest.fixture(scope="module")
def present(granite):
    with surface.serving(granite) as (cluster, http):
        return surface.read_surface(cluster, http, RELEASED["routes"], RELEASED["request fields"])


@pytest.mark.parametrize("area", RELEASED)
def test_every_released_name_is_still_there(present, area):
    assert missing(RELEASED[area], present[area]) == []


def test_the_comparison_notices_a_lost_method_and_a_renamed_argument(monkeypatch):
    monkeypatch.delattr(Client, "close")
    monkeypatch.setattr(Client, "speak", lambda self, words, *, timeout=None: None)
    monkeypatch.delattr(LLM, "chat")
    gone = missing(RELEASED["python"], surface.python_names())
    assert gone == ["LLM.chat", "Client.close", "Client.speak: text@0"]


def test_the_comparison_notices_a_lost_route_and_a_lost_field(cluster):
    """The shared cluster has no training routes, and its completions take no messages."""
    with httpx.Client(base_url=cluster.url, trust_env=False) as http:
        gone = missing(RELEASED["routes"], surface.routes(http, RELEASED["routes"]))
        fields = {"/v1/completions": ["prompt", "messages", "seed"]}
        assert missing(fields, surface.request_fields(http, fields)) == [
            "/v1/completions: messages"
        ]
    assert "/pause" in gone
    assert "/v1/messages" not in gone
