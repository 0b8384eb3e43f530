"""Learns what drafts cost from measured steps and passes, and when a model should stop."""

import math

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]

_OCTAVES = np.arange(17)
_MEASUREMENT_VARIANCE = 0.15**2
# Neighbouring octaves are much alike.
_PRIOR_COVARIANCE = 0.2**2 * 0.7 ** abs(_OCTAVES[:, None] - _OCTAVES)
_DRIFT = 1e-4

_MEMORY = 0.8
_FIRST_GUESS = 0.2
_FIRST_WAIT, _LONGEST_WAIT = 32, 512  # steps

_CHANCES = np.linspace(0, 1, 21)
_ROUNDS = 3


def _octaves_below(rows: NDArray[np.floating] | int) -> _Floats:
    shares: _Floats = (np.log2(rows)[..., None] - _OCTAVES).clip(0, 1)
    return shares


class StepCost:
    """Learns what more rows add to a step's time.

    For each doubling of the rows, time grows by a power of two between 0 (free) and 1 (in
    proportion). A Kalman filter learns those powers from the ratio of consecutive steps' times, in
    which the machine's drift and the lengths of the contexts cancel out.

    A step's time follows from all the homes' rows, but a home chooses only its own. It takes the
    others to grow in proportion, as they choose by the same rule. If it took them as fixed, each
    home would count only its own small gain against a pass that they all run at once.
    """

    def __init__(self) -> None:
        self._powers = (0.3 + 0.1 * _OCTAVES).clip(0.5, 0.9)
        self._covariance = _PRIOR_COVARIANCE.copy()
        self._last_rows, self._last_seconds = 0, 0.0  # No rows means no step to compare with.
        self._scale = 1.0  # all the homes' rows for each of ours

    def ratios(self, rows: int, most_added: int, each: int = 1) -> _Floats:
        """Returns the times with 0 to `most_added` lots of `each` more rows, relative to none."""
        all_rows = self._scale * (rows + each * np.arange(most_added + 1))
        logarithms = _octaves_below(all_rows) @ self._powers.clip(0.02, 1)
        return np.asarray(np.exp2(logarithms - logarithms[0]))

    def observe(self, own_rows: int, seconds: float, others: int = 0) -> None:
        rows = own_rows + others
        self._scale = rows / own_rows
        last_rows, last_seconds = self._last_rows, self._last_seconds
        self._last_rows, self._last_seconds = rows, seconds
        if last_rows in (0, rows):
            return
        crossed = _octaves_below(rows) - _octaves_below(last_rows)
        shared = self._covariance @ crossed
        variance = crossed @ shared + _MEASUREMENT_VARIANCE
        # A step that was descheduled is an outlier, and must not count for much.
        most = 2 * math.sqrt(variance)
        surprise = min(max(math.log2(seconds / last_seconds) - crossed @ self._powers, -most), most)
        self._powers += shared * surprise / variance
        self._covariance -= np.outer(shared, shared) / variance
        self._covariance += _DRIFT * (_PRIOR_COVARIANCE - self._covariance)

    def interrupt(self) -> None:
        """Notes that the next step cannot be compared with the last."""
        self._last_rows = 0


class PassCost:
    """Learns what a model drafter's passes cost, and when to retry one that seems not to pay."""

    def __init__(self) -> None:
        self.ratio = _FIRST_GUESS  # of one pass, to a step with no drafts
        self._seconds: float | None = None
        self.timed, self._idle, self._wait = 0, 0, _FIRST_WAIT

    def observe_pass(self, seconds: float | None) -> None:
        self._seconds = seconds
        if self._idle >= self._wait:
            self._idle, self._wait = 0, min(2 * self._wait, _LONGEST_WAIT)

    def observe_step(self, plain_seconds: float | None) -> None:
        """Weighs the last pass against what its step would have taken with no drafts, if known."""
        if self._seconds is not None and plain_seconds:
            measured = min(self._seconds / plain_seconds, 4 * self.ratio)  # against a stall
            self.timed += 1
            self.ratio += max(1 - _MEMORY, 1 / self.timed) * (measured - self.ratio)
        self._seconds = None

    def is_time_to_probe(self, pays: bool) -> bool:
        """Call this once a step. It stays true until a pass has run, which a fed step cannot do."""
        self._idle = 0 if pays else self._idle + 1
        if pays:
            self._wait = max(self._wait - 1, _FIRST_WAIT)
        return self._idle >= self._wait


class Stopping:
    """Says when a model that guesses its drafts' odds should stop making them.

    A pass buys a look at the next draft, which may then be verified and built on, or dropped. Its
    worth therefore depends on how often drafts turn out sure, which a mean acceptance would hide.

    It plans for one sequence among others like it, and its unit of time is a step with no drafts.
    Drafts fall in classes, with `shares` of them in each and `rates` of acceptance. `row_times`
    is what each further draft adds to a verify.
    """

    def __init__(
        self, shares: _Floats, rates: _Floats, row_times: _Floats, pass_time: float
    ) -> None:
        self._model = shares, rates, row_times, pass_time
        # The secant method finds the speed at which a step's tokens are worth just its time.
        speeds, surpluses = [1.0, 1.3], list[float]()
        for _ in range(_ROUNDS + 1):
            surpluses += map(self._surplus, speeds[len(surpluses) :])
            if abs(surpluses[-1]) < 1e-3 or surpluses[-1] == surpluses[-2]:
                break
            slope = (surpluses[-1] - surpluses[-2]) / (speeds[-1] - speeds[-2])
            speeds.append(max(speeds[-1] - surpluses[-1] / slope, 0.1))
        self.speed = speeds[len(surpluses) - 1]  # under 1 if even the first pass loses

    def worth(self, made: int, chance: float) -> float:
        """Returns another pass's worth in tokens, after `made` drafts that hold with `chance`."""
        if made >= len(self._worths):
            return 0.0
        return float(np.interp(chance, _CHANCES, self._worths[made]))

    def _surplus(self, speed: float) -> float:
        shares, rates, row_times, pass_time = self._model
        after = _CHANCES[:, None] * rates
        self._worths, onward = list[_Floats](), np.zeros_like(_CHANCES)
        for row_time in row_times[::-1]:
            kept = after - speed * row_time + np.interp(after, _CHANCES, onward)
            self._worths.insert(0, kept.clip(0) @ shares)
            onward = (self._worths[0] - speed * pass_time).clip(0)
        return 1 + float(self._worths[0][-1]) - speed * (1 + pass_time)
