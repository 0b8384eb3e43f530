"""How many frontends a server gets."""

import pytest

from paceline.cluster.planning import frontends
from paceline.cluster.planning.forecast import H100
from paceline.cluster.planning.hardware import Hardware
from paceline.cluster.planning.settings import Settings
from paceline.cluster.planning.vllm.translation import settings_from


@pytest.mark.parametrize(
    ("hardware", "cores", "count"),
    [
        (Hardware(2), 128, 1),
        (Hardware(1, gpu=H100), 4, 1),
        (Hardware(1, gpu=H100), 16, 2),
        (Hardware(8, gpu=H100), 128, 4),
        (Hardware(8, gpu=H100), 20, 3),
        (Hardware(8, nodes=8, gpu=H100), 128, 16),
    ],
)
def test_the_default_follows_the_gpus_and_the_spare_cores(monkeypatch, hardware, cores, count):
    monkeypatch.setattr(frontends, "usable_cores", lambda: cores)
    assert frontends.count_frontends(Settings(), hardware, speaks=False) == count
    assert frontends.count_frontends(Settings(), hardware, speaks=True) == 1
    assert frontends.count_frontends(Settings(api_server_count=7), hardware, speaks=True) == 7


def test_a_cluster_with_no_port_only_warns_of_the_flag():
    settings = settings_from("", {"api_server_count": 4})
    assert settings.api_server_count is None
    assert settings.remarks["--api-server-count"].warns
