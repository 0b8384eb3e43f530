"""Whether the router can serve, for the probes and the metrics."""

import time
from collections import Counter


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
