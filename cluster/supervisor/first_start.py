"""When to give up on ranks that have never served.

Until then nothing says how long a start should take, or that it can succeed at all.
"""

import time
from collections import defaultdict
from collections.abc import Mapping

from paceline.cluster.supervisor.children import ClusterFailed
from paceline.proto.control_pb2 import CAUSE_CANNOT_START, Fault, Progress
from paceline.proto.system.errors import StartupError


class FirstStart:
    """Each method returns if the start may go on, and otherwise raises the reason."""

    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._steps, self._advanced_at = 0, 0.0
        self._first_fault: str | None = None

    def allow_retry(self, fault: Fault) -> None:
        if fault.cause == CAUSE_CANNOT_START:
            raise StartupError(fault.description)
        if (first := self._first_fault) is not None:
            causes = first if first == fault.description else f"{first}, then {fault.description}"
            raise ClusterFailed(f"the first start failed twice: {causes}")
        self._first_fault = fault.description

    def require_progress(self, ranks: Mapping[int, Progress], started_at: float) -> None:
        """One rank's progress counts for all, since the others may be waiting for it."""
        now, steps = time.monotonic(), sum(each.steps for each in ranks.values())
        if steps != self._steps:
            self._steps, self._advanced_at = steps, now
        if now - max(self._advanced_at, started_at) > self._idle_seconds:
            raise ClusterFailed(
                f"the first start got no further for {self._idle_seconds:g} s (--start-timeout): "
                + _stages(ranks)
            )


def _stages(ranks: Mapping[int, Progress]) -> str:
    by_stage = defaultdict(list)
    for rank in sorted(ranks):
        by_stage[ranks[rank].stage].append(str(rank))
    return "; ".join(f"rank {', '.join(which)} was {stage}" for stage, which in by_stage.items())
