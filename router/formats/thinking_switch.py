"""`enable_thinking`, for templates that call it something else or have no such switch."""

import re
from typing import Any

from paceline.router.core.errors import InvalidRequest

_OWN_SWITCH = re.compile(r"\bthinking is (not )?defined")


def switch_thinking(given: dict[str, Any], template: str) -> dict[str, Any]:
    """A template that knows </think> and has no switch is that of a model that always reasons."""
    if "enable_thinking" not in given or "enable_thinking" in template:
        return given
    if _OWN_SWITCH.search(template):
        return {"thinking": bool(given["enable_thinking"]), **given}
    if "</think>" in template:
        require_thinking(given)
    return given


def require_thinking(given: dict[str, Any]) -> None:
    if not given.get("enable_thinking", True):
        raise InvalidRequest(
            "this model always reasons, so enable_thinking cannot be false, nor reasoning_effort "
            "none; thinking_token_budget can cut its reasoning short",
            "reasoning_effort",
        )


def check_effort(effort: object, allowed: tuple[str, ...]) -> None:
    if effort not in allowed:
        raise InvalidRequest(
            f"reasoning_effort is {effort!r:.40}; this model takes {', '.join(allowed)}",
            "reasoning_effort",
        )
