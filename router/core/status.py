"""What the router serves, and whether it can, for the probes, the log and the metrics.

Whether the router can serve, for the probes and the metrics.
"""

import hashlib
import time
from collections import Counter
from importlib.metadata import version

from paceline.proto.control_pb2 import Model


def fingerprint_of(model: Model, architecture: str) -> str:
    return f"fp_{hashlib.sha256(f'{model.digest} {architecture}'.encode()).hexdigest()[:32]}"


def build_of(model: Model) -> dict[str, str]:
    """What decides a model's tokens, as the log, /version and the metrics name it."""
    return {
        "version": version("paceline"),
        "revision": model.revision,
        "quantization": model.quantization,
    }


class State:
    def __init__(self) -> None:
        self.warm = False
        self.draining = False
        self.codec_down = False
        self.restarts: Counter[str] = Counter()  # by cause
        self._paused_at: float | None = None
        self._earlier_pauses = 0.0

    def set_warm(self, warm: bool) -> None:
        if warm != self.warm:
            self._earlier_pauses, self.warm = self.paused_seconds, warm
            self._paused_at = None if warm else time.monotonic()

    @property
    def paused_seconds(self) -> float:
        """Waiting for ranks to restart. The first load does not count."""
        pause = 0 if self._paused_at is None else time.monotonic() - self._paused_at
        return self._earlier_pauses + pause

    def describe(self) -> str:
        if self.draining:
            return "draining"
        if self.warm and self.codec_down:
            return "codec down"
        return "ok" if self.warm else "restarting" if self.restarts else "loading"
