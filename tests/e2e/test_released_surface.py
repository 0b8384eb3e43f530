"""Names may be added to what has been released, but none may go."""

import pytest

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
def present(cluster):
    return surface.read_surface(cluster.address, cluster.url)


@pytest.mark.parametrize("area", RELEASED)
def test_every_released_name_is_still_there(present, area):
    assert missing(RELEASED[area], present[area]) == []


def test_the_comparison_notices_a_lost_method_and_a_renamed_argument(monkeypatch):
    monkeypatch.delattr(Client, "close")
    monkeypatch.setattr(Client, "speak", lambda self, words, *, timeout=None: None)
    gone = missing(RELEASED["python"], surface.python_names())
    assert gone == ["Client.close", "Client.speak: text@0"]
