"""The CPU backend at its latest: a queued kernel runs only when the queue is flushed.

With real threads a missed flush is a race, which small tensors nearly always win.
"""

from paceline.kernels.cpu.backend import CpuBackend


class _LateRunner:
    def __init__(self, runner):
        self._runner, self._waiting = runner, []
        self.queueing, self.longest_queue = False, 0

    def flush(self):
        self.longest_queue = max(self.longest_queue, len(self._waiting))
        while self._waiting:
            self._waiting.pop(0)()

    def __getattr__(self, name):
        kernel = getattr(self._runner, name)
        if not self.queueing:
            return kernel
        return lambda *arguments: self._waiting.append(lambda: kernel(*arguments))


class DeferredBackend(CpuBackend):
    def __init__(self):
        super().__init__(1)
        self._run, self._has_helpers = _LateRunner(self._run), True

    @property
    def longest_queue(self):
        return self._run.longest_queue
