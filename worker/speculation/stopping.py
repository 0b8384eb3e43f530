"""When a model that guesses its drafts' odds should stop making them.

A pass buys a look at the next draft, which may then be verified and built on, or dropped. Its
worth therefore depends on how often drafts turn out sure, which a mean acceptance would hide.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_CHANCES = np.linspace(0, 1, 21)
_ROUNDS = 3


class Stopping:
    """For one sequence among others like it. Times are in steps that have no drafts.

    Drafts fall in classes, with `shares` of them in each and `rates` of acceptance. `row_times`
    is what each further draft adds to a verify.
    """

    def __init__(self, shares: Floats, rates: Floats, row_times: Floats, pass_time: float) -> None:
        self._model = shares, rates, row_times, pass_time
        # The speed at which a step's tokens are worth just its time, by the secant method.
        speeds, surpluses = [1.0, 1.3], list[float]()
        for _ in range(_ROUNDS + 1):
            surpluses += map(self._surplus, speeds[len(surpluses) :])
            if abs(surpluses[-1]) < 1e-3 or surpluses[-1] == surpluses[-2]:
                break
            slope = (surpluses[-1] - surpluses[-2]) / (speeds[-1] - speeds[-2])
            speeds.append(max(speeds[-1] - surpluses[-1] / slope, 0.1))
        self.speed = speeds[len(surpluses) - 1]  # under 1 if even the first pass loses

    def worth(self, made: int, chance: float) -> float:
        """Of another pass, in tokens, after so many drafts that are all right with that chance."""
        if made >= len(self._worths):
            return 0.0
        return float(np.interp(chance, _CHANCES, self._worths[made]))

    def _surplus(self, speed: float) -> float:
        shares, rates, row_times, pass_time = self._model
        after = _CHANCES[:, None] * rates
        self._worths, onward = list[Floats](), np.zeros_like(_CHANCES)
        for row_time in row_times[::-1]:
            kept = after - speed * row_time + np.interp(after, _CHANCES, onward)
            self._worths.insert(0, kept.clip(0) @ shares)
            onward = (self._worths[0] - speed * pass_time).clip(0)
        return 1 + float(self._worths[0][-1]) - speed * (1 + pass_time)
