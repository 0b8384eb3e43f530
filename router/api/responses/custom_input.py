"""A custom tool takes free text. The model writes it as a function's one argument, `input`."""

import json
import re

from paceline.router.api.turns.writer import arguments_of
from paceline.router.formats.events import Call

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MOST_OPENING_CHARACTERS = 64
# As much of a JSON string as can be decoded. Half of a surrogate pair waits for the other.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+"
)


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(call: Call) -> str:
    """If the model wrote no such string, the tool gets what it did write, and can complain."""
    text = (arguments_of(call) or {}).get("input")
    return text if isinstance(text, str) else call.text


class CustomInput:
    """Decodes that string while it is being written, if it is the first argument."""

    def __init__(self) -> None:
        self.length = 0  # of what it has given
        self._held = ""
        self._begun = False

    def push(self, arguments: str) -> str:
        self._held += arguments
        if not self._begun:
            if not (opening := _OPENING.match(self._held, 0, _MOST_OPENING_CHARACTERS)):
                return ""
            self._begun, self._held = True, self._held[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        text: str = json.loads(f'"{whole.group()}"', strict=False)
        self.length += len(text)
        return text
