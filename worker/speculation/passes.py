"""What a model drafter's passes cost, and when to try one that seems not to pay."""

_MEMORY = 0.8
_FIRST_GUESS = 0.2
_FIRST_WAIT, _LONGEST_WAIT = 32, 512  # steps


class PassCost:
    def __init__(self) -> None:
        self.ratio = _FIRST_GUESS  # of one pass, to a step with no drafts
        self._seconds: float | None = None
        self.timed, self._idle, self._wait = 0, 0, _FIRST_WAIT

    def observe_pass(self, seconds: float | None) -> None:
        self._seconds = seconds
        if self._idle >= self._wait:
            self._idle, self._wait = 0, min(2 * self._wait, _LONGEST_WAIT)

    def observe_step(self, plain_seconds: float | None) -> None:
        """What the step after the pass would have taken with no drafts, if that is known."""
        if self._seconds is not None and plain_seconds:
            measured = min(self._seconds / plain_seconds, 4 * self.ratio)  # against a stall
            self.timed += 1
            self.ratio += max(1 - _MEMORY, 1 / self.timed) * (measured - self.ratio)
        self._seconds = None

    def is_time_to_probe(self, pays: bool) -> bool:
        """Asked once a step. It stays so until a pass has run, which a fed step cannot do."""
        self._idle = 0 if pays else self._idle + 1
        if pays:
            self._wait = max(self._wait - 1, _FIRST_WAIT)
        return self._idle >= self._wait
