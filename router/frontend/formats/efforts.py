"""Fits `reasoning_effort` and `enable_thinking` to what a template understands.

Clients know seven efforts, and each template takes a few of them.
"""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from paceline.router.errors import InvalidRequest

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_UNCOMMON = ("xhigh", "max")
_OWN_SWITCH = re.compile(r"\bthinking is (not )?defined")


class Efforts:
    """Finds which efforts a template takes, by trying each when a chat first names one."""

    def __init__(self, template: str, sample: Callable[..., str | None]) -> None:
        self._template, self._sample = template, sample
        self._own_words = {"none": "no_think"} if self._names("no_think") else {}

    def fit(self, usual: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """Lays a chat's template arguments over the server's, with an effort that is taken."""
        arguments = usual | own
        effort = arguments.pop("reasoning_effort", None)
        if effort == "none" and "enable_thinking" not in own:
            arguments["enable_thinking"] = False
        if "reasoning_effort" in self._template:
            deciding = own if "reasoning_effort" in own else arguments
            if not deciding.get("enable_thinking", True) and not self._has_switch:
                effort = "none"
            if effort in EFFORTS and self._taken:
                effort = self._word(nearest_effort(effort, self._taken))
        return arguments if effort is None else arguments | {"reasoning_effort": effort}

    def _word(self, effort: str) -> str:
        return self._own_words.get(effort, effort)

    def _names(self, word: str) -> bool:
        return bool(re.search(f"effort.*['\"]{word}['\"]", self._template))

    @cached_property
    def _has_switch(self) -> bool:
        return self._sample(enable_thinking=True) != self._sample(enable_thinking=False)

    @cached_property
    def _taken(self) -> list[str]:
        """A template that does not refuse the efforts that it lacks gives them all one prompt.

        That is the prompt of an effort that it names, such as max, or else of the common ones.
        """
        show = partial(self._sample, enable_thinking=True)
        shown = {each: show(reasoning_effort=self._word(each)) for each in EFFORTS}
        fallback = show(reasoning_effort="unheard of")
        known = [each for each in EFFORTS if shown[each] not in (None, fallback)]
        alike = [each for each in EFFORTS if fallback and shown[each] == fallback]
        named = [each for each in alike if self._names(self._word(each))]
        return known + (named or [each for each in alike if each not in _UNCOMMON])


def nearest_effort(effort: object, taken: Sequence[str]) -> str:
    """Chooses among `taken`. A tie goes to the higher, and no wish to reason becomes none."""
    if effort not in EFFORTS:
        raise InvalidRequest(
            f"reasoning_effort is {effort!r:.40}; it must be one of {', '.join(EFFORTS)}",
            "reasoning_effort",
        )

    def distance(level: str) -> tuple[bool, int, int]:
        above = EFFORTS.index(level) - EFFORTS.index(effort)
        return level == "none" != effort, abs(above), -above

    return min(taken, key=distance)


def switch_thinking(given: dict[str, Any], template: str) -> dict[str, Any]:
    """Passes `enable_thinking` on as `thinking`, to a template that reads only that."""
    unread = "enable_thinking" in given and "enable_thinking" not in template
    if unread and _OWN_SWITCH.search(template):
        return {"thinking": bool(given["enable_thinking"]), **given}
    return given
