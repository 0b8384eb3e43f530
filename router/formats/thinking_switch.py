"""`enable_thinking`, for templates that call it something else."""

import re
from typing import Any

_OWN_SWITCH = re.compile(r"\bthinking is (not )?defined")


def switch_thinking(given: dict[str, Any], template: str) -> dict[str, Any]:
    unread = "enable_thinking" in given and "enable_thinking" not in template
    if unread and _OWN_SWITCH.search(template):
        return {"thinking": bool(given["enable_thinking"]), **given}
    return given
