"""One node's work on the weights of a reload, before any rank loads them."""

import shutil
import threading
from pathlib import Path

from paceline.cluster.planning.new_weights import pin_new_weights
from paceline.cluster.planning.settings import Settings
from paceline.cluster.supervisor.identity import model_identity
from paceline.proto.control_pb2 import Launch, Model, Prepared, Weights
from paceline.proto.system.errors import StartupError, in_one_line


class Preparation:
    """It checks, pins and hashes on a thread, so that heartbeats and the old ranks go on."""

    def __init__(
        self, weights: Weights, rank: Launch, settings: Settings, originals: dict[str, str]
    ) -> None:
        """`rank` is a pinned launch. `originals` gains the pinned folder, until `discard`."""
        self.outcome: Prepared | None = None  # until it is done
        self.model, self.ignored_files = Model(), list[str]()
        self._private = Path(rank.runtime_folder, f"weights-{weights.id:016x}")
        self._originals, originals[str(self._private)] = originals, weights.folder
        arguments = weights.folder, Launch.FromString(rank.SerializeToString()), settings
        threading.Thread(target=self._run, args=arguments, daemon=True).start()

    def discard(self) -> None:
        shutil.rmtree(self._private, ignore_errors=True)
        del self._originals[str(self._private)]

    def _run(self, path: str, rank: Launch, settings: Settings) -> None:
        try:
            if "\0" in path:
                raise StartupError("the path has a NUL character in it, so it names no folder")
            folder = Path(path).expanduser().resolve()
            self._private.mkdir()
            new = pin_new_weights(rank.model, rank.drafter, folder, self._private, settings)
            self.model, self.ignored_files = new.model, new.ignored_files
            self.outcome = Prepared(identity=model_identity(self._private, dummy=False))
        except Exception as error:  # no folder may end the server
            cause = str(error) if isinstance(error, StartupError) else in_one_line(error)
            self.outcome = Prepared(error=cause.replace(str(self._private), path))
