"""Keeps half a surrogate pair out of the JSON that a model writes.

Clients decode such an escape to a string that they cannot encode again, so their next turn fails.
"""

import re

_HIGH = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
_ESCAPE = re.compile(
    rf"{_HIGH}\\u[dD][c-fC-F][0-9a-fA-F]{{2}}"
    rf"|(?P<undecided>(?:{_HIGH})?(?:\\(?:u[0-9a-fA-F]{{0,3}})?)?\Z)"
    r"|(?P<half>\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
    r"|\\.",
    re.DOTALL,
)


class WholeCharacters:
    """Passes JSON through as it arrives, with U+FFFD for the escape of each lone surrogate."""

    def __init__(self) -> None:
        self._held = ""

    def push(self, text: str) -> str:
        text, self._held = self._held + text, ""
        return _ESCAPE.sub(self._mend, text)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return re.sub(_HIGH, "\ufffd", held)

    def _mend(self, escape: re.Match[str]) -> str:
        if escape["undecided"]:
            self._held = escape[0]
            return ""
        return "\ufffd" if escape["half"] else escape[0]
