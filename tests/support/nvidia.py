"""Cards for planning to find, where there are none."""

from paceline.cluster.planning import hardware
from paceline.cluster.planning.forecast import H100


def pretend_gpus(monkeypatch, count, gpu=H100):
    monkeypatch.setattr(hardware, "find_gpus", lambda: [gpu] * count)
