"""Values as vLLM's users write them, on a command line or in Python."""

import json
import re
from typing import Any, NamedTuple

from paceline.cluster.planning.settings import Remark

_COUNT = re.compile(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)(?:\.0+)?([KMGT]?)")
_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}


class Refused(Exception):
    """A flag cannot do what it says. The message says what to use instead."""


class Outcome(NamedTuple):
    """What a flag that is accepted comes to."""

    fields: dict[str, Any]  # of Settings
    remark: Remark | None = None


def no_effect(reason: str) -> Outcome:
    return Outcome({}, Remark(f"no effect, as {reason}", warns=True))


def parsed(value: Any) -> Any:
    """The JSON that a word holds, or else the word."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return {"True": True, "False": False}.get(value, value)


def count(value: Any) -> int:
    """32k is 32,000, and 32K is 32,768."""
    if not (found := _COUNT.fullmatch(str(value).strip().replace("_", ""))):
        raise Refused(f"{value!s:.40} is not a count, such as 8, 32k or 32K")
    if found[1]:
        return int(float(found[1]) * 1000 ** _POWERS[found[2]])
    return int(int(found[3]) * 1024 ** _POWERS.get(found[4].lower(), 0))
