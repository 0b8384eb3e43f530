"""A clock for supervisors, which a test puts forward rather than sleep until a timeout."""

import math
import sys
import threading
import time
from contextlib import suppress

import psutil

from tests.support.clusters import wait_until


class Clock:
    """Stands in for the module `time`, and runs as the real clock does but for its skips.

    Threads that are older than it see no skips, so the clusters that tests share are left alone.
    """

    def __init__(self, monkeypatch):
        self._skipped = 0.0
        self._older = set(threading.enumerate()) - {threading.current_thread()}
        for name, module in list(sys.modules.items()):
            if name.startswith("paceline.cluster.supervisor.") and hasattr(module, "time"):
                monkeypatch.setattr(module, "time", self)

    sleep = staticmethod(time.sleep)

    def monotonic(self):
        is_older = threading.current_thread() in self._older
        return time.monotonic() + (0 if is_older else self._skipped)

    def skip_until(self, condition, *nodes, stride=9):
        """Skips `stride` seconds at a time.

        Between skips, every child of `nodes` that is not frozen gets to send a heartbeat. So with a
        stride under the limit on silence, none of those is ever taken for lost.
        """
        skipped_at = -math.inf

        def holds_or_skip():
            nonlocal skipped_at
            if condition():
                return True
            children = [child for node in nodes for child in (*node.children, *node.frontends)]
            if all(child.heard >= skipped_at or _is_frozen(child) for child in children):
                self._skipped += stride
                skipped_at = self.monotonic()
            return False

        wait_until(holds_or_skip)

    def skip(self, seconds, *nodes, stride=9):
        end = self.monotonic() + seconds
        self.skip_until(lambda: self.monotonic() > end, *nodes, stride=stride)

    def skip_to_the_end(self, node, stride=9):
        """Raises the reason why `node` ends."""
        self.skip_until(lambda: _has_ended(node), node, stride=stride)
        node.wait()


def _is_frozen(child):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(child.process.pid).status() == psutil.STATUS_STOPPED
    return False


def _has_ended(node):
    try:
        node.wait(0)
    except Exception as error:
        return not isinstance(error, TimeoutError)
    return True
