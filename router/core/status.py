"""What the router serves, and whether it can, for the probes, the log and the metrics."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from typing import NamedTuple

from paceline.proto.control_pb2 import Model
from paceline.proto.inference_pb2 import RankInfo
from paceline.proto.wire_pb2 import Ready
from paceline.router.errors import NotReady


class Served(NamedTuple):
    """The labels of `paceline:model_info`."""

    version: str
    revision: str
    quantization: str
    system_fingerprint: str
    weight_version: str


class Status:
    """It changes only through its methods, which tell its watchers."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.ranks: list[RankInfo] = []
        self.fingerprint = ""  # It is empty until the ranks have said what they run on.
        self.warm = False
        self.draining = False
        self.is_paused = False
        self.weight_version: str | None = None  # This is the trainer's label.
        self.restarts: Counter[str] = Counter()  # They are counted by cause.
        self._without_codec: set[int] = set()  # These frontends cannot make audio.
        self._watchers: list[Callable[[], None]] = []
        self._paused_at: float | None = None
        self._earlier_pauses = 0.0

    @property
    def ready(self) -> bool:
        return self.warm and not self._without_codec and not self.draining

    @property
    def build(self) -> dict[str, str]:
        """This is what decides a model's tokens, as the log, /version and the metrics name it."""
        return {
            "version": version("paceline"),
            "revision": self.model.revision,
            "quantization": self.model.quantization,
        }

    @property
    def paused_seconds(self) -> float:
        """This is the time spent waiting for ranks to restart. The first load does not count."""
        pause = 0 if self._paused_at is None else time.monotonic() - self._paused_at
        return self._earlier_pauses + pause

    def describe(self) -> str:
        if self.draining:
            return "draining"
        if self.warm:
            return "codec down" if self._without_codec else "ok"
        return "restarting" if self.restarts else "loading"

    def check_open(self) -> None:
        """Refuses a request before the first load and during a drain, but not during a restart."""
        if self.draining:
            raise NotReady("the server is shutting down")
        if not self.ranks:
            raise NotReady("the model is still loading")

    def watch(self, watcher: Callable[[], None]) -> None:
        self._watchers.append(watcher)

    def note_ranks(self, ready: Ready) -> None:
        self.ranks = list(ready.ranks)
        self.fingerprint = fingerprint_of(self.model, ready.architecture)
        self._earlier_pauses, self._paused_at, self.warm = self.paused_seconds, None, True
        self._tell_watchers()

    def note_ranks_lost(self) -> None:
        if self.warm:
            self._paused_at, self.warm = time.monotonic(), False
            self._tell_watchers()

    def note_restart(self, cause: str) -> None:
        self.restarts[cause] += 1
        self._tell_watchers()

    def note_weights(self, model: Model) -> None:
        """Takes the identity of the weights that the next ranks will load."""
        self.model.digest, self.model.revision = model.digest, model.revision
        self._tell_watchers()

    def note_weight_version(self, label: str | None) -> None:
        self.weight_version = label
        self._tell_watchers()

    def note_codec(self, frontend: int, *, works: bool) -> None:
        if works == (frontend in self._without_codec):
            self._without_codec ^= {frontend}
            self._tell_watchers()

    def note_pause(self, *, is_paused: bool) -> None:
        self.is_paused = is_paused
        self._tell_watchers()

    def note_draining(self) -> None:
        self.draining = True
        self._tell_watchers()

    def _tell_watchers(self) -> None:
        for watcher in self._watchers:
            watcher()


def fingerprint_of(model: Model, architecture: str) -> str:
    return f"fp_{hashlib.sha256(f'{model.digest} {architecture}'.encode()).hexdigest()[:32]}"
