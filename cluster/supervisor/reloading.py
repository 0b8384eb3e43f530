"""Decides which weights the ranks load, while a reload prepares, tries and may abandon new ones.

Invariants: no rank stops until every node has found the same new weights, with the tensors that the
model needs. Those replace the old for good only once all ranks are warm on them. Each reload gets
one answer, when ranks serve again or when none can.
"""

import logging
import secrets
import shutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from paceline.cluster.planning.new_weights import pin_new_weights
from paceline.cluster.planning.settings import Settings
from paceline.cluster.supervisor.membership import Membership, model_identity
from paceline.common.errors import StartupError, in_one_line
from paceline.proto.control_pb2 import Directive, Launch, Model, Order, Prepared, Reloaded, Weights

logger = logging.getLogger(__name__)


class Preparation:
    """Checks, pins and hashes new weights on a thread, so that heartbeats and ranks go on."""

    def __init__(
        self, weights: Weights, rank: Launch, settings: Settings, originals: dict[str, str]
    ) -> None:
        """`rank` is a pinned launch. `originals` gains the pinned folder, until `discard`."""
        self.outcome: Prepared | None = None  # until it is done
        self.model, self.ignored_files = Model(), list[str]()
        self._private = Path(rank.runtime_folder, f"weights-{weights.id:016x}")
        self._originals = originals
        originals[str(self._private)] = weights.folder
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


class Reloader:
    """Runs the leader's reloads. The leader reports on the ranks, and restarts them when told."""

    def __init__(
        self,
        launches: Sequence[Launch],
        settings: Settings,
        originals: dict[str, str],
        directive: Directive,
        order: Callable[[Order], None],
    ) -> None:
        """It keeps the directive's weights, and the model in the ranks' launches, up to date."""
        self._router, *self._ranks = launches
        self._settings, self._originals = settings, originals
        self._directive, self._order = directive, order
        self._served: Preparation | None = None  # None: the weights of the first start
        self._candidate: Preparation | None = None
        self._failure = ""  # of a trial, until the old weights are back

    def begin(self, path: str) -> None:
        path = path or self._directive.served.folder or self._originals[self._router.model.folder]
        weights = Weights(id=secrets.randbits(64) | 1, folder=path)
        self._directive.candidate.CopyFrom(weights)
        self._candidate = Preparation(weights, self._ranks[0], self._settings, self._originals)

    def start_trial(self, membership: Membership | None) -> bool:
        """Says whether new weights have just become ready on all nodes, so ranks must restart."""
        candidate, directive = self._candidate, self._directive
        if candidate is None or directive.on_trial or (ours := candidate.outcome) is None:
            return False
        theirs = membership.prepared(directive.candidate.id) if membership else {}
        errors = [ours.error] if ours.error else []
        for node, each in theirs.items():
            if each is not None and each.identity != ours.identity:
                cause = each.error or f"{directive.candidate.folder} differs from the leader's"
                errors.append(f"on node {node}, {cause}")
        if errors:
            self._drop_candidate()
            self._fail(f"{errors[0]}; nothing has changed")
        elif all(each is not None for each in theirs.values()):
            directive.candidate.identity, directive.on_trial = ours.identity, True
            self._launch_with(candidate.model)
        return directive.on_trial

    def abandon_trial(self, cause: str) -> bool:
        """Says whether the ranks that failed were trying new weights. The next get the old."""
        if not self._directive.on_trial:
            return False
        self._failure = cause
        self._drop_candidate()
        self._launch_with(self._served.model if self._served else self._router.model)
        return True

    def note_warm(self) -> None:
        if self._candidate and self._directive.on_trial:
            self._adopt(self._candidate)
        elif self._failure:
            self._fail(f"{self._failure}; the old weights are serving again")

    def note_old_files_gone(self) -> None:
        message = (
            "the old weights' files have been overwritten or removed, so there is nothing to go "
            "back to, and nothing is served until a reload succeeds"
        )
        if self._failure:
            self._fail(f"{self._failure}; {message}")
        else:
            logger.error(message)

    def _adopt(self, new: Preparation) -> None:
        self._directive.served.CopyFrom(self._directive.candidate)
        self._served, self._candidate = new, self._served
        self._drop_candidate()
        message = f"the weights of {self._directive.served.folder} are serving"
        if new.ignored_files:
            message += f"; these differ there, and are not used: {', '.join(new.ignored_files)}"
        logger.info(message)
        self._order(Order(reloaded=Reloaded(success=True, message=message)))

    def _drop_candidate(self) -> None:
        if self._candidate:
            self._candidate.discard()
        self._candidate, self._directive.on_trial = None, False
        self._directive.ClearField("candidate")

    def _launch_with(self, model: Model) -> None:
        for launch in self._ranks:
            launch.model.CopyFrom(model)

    def _fail(self, message: str) -> None:
        logger.error("the reload failed", extra={"cause": message})
        self._failure = ""
        self._order(Order(reloaded=Reloaded(message=message)))
