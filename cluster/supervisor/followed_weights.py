"""A follower's side of reloads: it prepares the weights that the leader names."""

from collections.abc import Sequence

from paceline.cluster.planning.settings import Settings
from paceline.cluster.supervisor.preparation import Preparation
from paceline.proto.control_pb2 import Directive, Heartbeat, Launch
from paceline.proto.system.errors import StartupError


class FollowedWeights:
    def __init__(
        self, launches: Sequence[Launch], settings: Settings, originals: dict[str, str]
    ) -> None:
        _, *self._ranks = launches
        self._settings, self._originals = settings, originals
        self._preparations: dict[int, Preparation] = {}

    def follow(self, directive: Directive, heartbeat: Heartbeat) -> None:
        named = {each.id: each for each in (directive.served, directive.candidate) if each.id}
        for stale in self._preparations.keys() - named.keys():
            self._preparations.pop(stale).discard()
        heartbeat.ClearField("prepared")
        for number, weights in named.items():
            if number not in self._preparations:
                new = Preparation(weights, self._ranks[0], self._settings, self._originals)
                self._preparations[number] = new
            if (outcome := self._preparations[number].outcome) is not None:
                heartbeat.prepared[number].CopyFrom(outcome)

    def ranks(self, directive: Directive) -> list[Launch] | None:
        """Their launches. None while a node that joined after a reload is catching up."""
        weights = directive.candidate if directive.on_trial else directive.served
        if not weights.id:
            return self._ranks
        preparation = self._preparations[weights.id]
        if (outcome := preparation.outcome) is None:
            return None
        if outcome.identity != weights.identity:
            cause = outcome.error or "this node has other files there"
            raise StartupError(f"the leader has reloaded from {weights.folder}, but {cause}")
        launches = [Launch.FromString(each.SerializeToString()) for each in self._ranks]
        for launch in launches:
            launch.model.CopyFrom(preparation.model)
        return launches
