"""What more rows add to a step's time, learned from measured steps.

For each doubling of the rows, time grows by a power of two between 0 (free) and 1 (in proportion).
A Kalman filter learns those powers from the ratio of consecutive steps' times, in which the
machine's drift and the lengths of the contexts cancel out.
"""

import math

import numpy as np
from numpy.typing import NDArray

_OCTAVES = np.arange(17)
_MEASUREMENT_VARIANCE = 0.15**2
# Neighbouring octaves are much alike.
_PRIOR_COVARIANCE = 0.2**2 * 0.7 ** abs(_OCTAVES[:, None] - _OCTAVES)
_DRIFT = 1e-4


def _octaves_below(rows: NDArray[np.int64] | int) -> NDArray[np.float64]:
    shares: NDArray[np.float64] = (np.log2(rows)[..., None] - _OCTAVES).clip(0, 1)
    return shares


class StepCost:
    def __init__(self) -> None:
        self._powers = (0.3 + 0.1 * _OCTAVES).clip(0.5, 0.9)
        self._covariance = _PRIOR_COVARIANCE.copy()
        self._last: tuple[int, float] | None = None

    def ratios(self, rows: int, most_added: int, each: int = 1) -> NDArray[np.float64]:
        """The time with 0, 1, ... `most_added` times `each` more rows, over the time with none."""
        logarithms = _octaves_below(rows + each * np.arange(most_added + 1)) @ self._powers.clip(
            0.02, 1
        )
        return np.asarray(np.exp2(logarithms - logarithms[0]))

    def observe(self, rows: int, seconds: float) -> None:
        last, self._last = self._last, (rows, seconds)
        if last is None or last[0] == rows:
            return
        crossed = _octaves_below(rows) - _octaves_below(last[0])
        shared = self._covariance @ crossed
        variance = crossed @ shared + _MEASUREMENT_VARIANCE
        # A step that was descheduled is an outlier, and must not count for much.
        most = 2 * math.sqrt(variance)
        surprise = min(max(math.log2(seconds / last[1]) - crossed @ self._powers, -most), most)
        self._powers += shared * surprise / variance
        self._covariance -= np.outer(shared, shared) / variance
        self._covariance += _DRIFT * (_PRIOR_COVARIANCE - self._covariance)

    def interrupt(self) -> None:
        """The next step cannot be compared with the last."""
        self._last = None
