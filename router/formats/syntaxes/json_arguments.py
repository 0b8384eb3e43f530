"""A call's arguments as one JSON object, which comes after the call's name."""

from paceline.router.formats.call_syntax import json_or

_CLOSERS = {"{": "}", "[": "]"}
_FENCE = "```"


class JsonArguments:
    """Passes the object through as it arrives, without a code fence or anything else around it."""

    def __init__(self) -> None:
        self.ended = self.in_string = False
        self._escaped = False
        self._closers: list[str] = []
        self._before = ""

    def push(self, text: str) -> str:
        return "".join(filter(self._takes, text))

    def close(self) -> str:
        """What completes the object. If none began, the client gets what was written instead."""
        if self._closers or self.ended:
            quote = "\\" * self._escaped + '"' * self.in_string
            return self.push(quote + "".join(reversed(self._closers)))
        self.ended, text = True, self._unfenced()
        decoded = json_or(text, None)
        return (decoded if isinstance(decoded, str) else text) or "{}"

    def _takes(self, character: str) -> bool:
        if self.ended:
            return False
        if not self._closers and (character != "{" or self._unfenced()):
            self._before += character
            return False
        if self.in_string:
            self.in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character in _CLOSERS:
            self._closers.append(_CLOSERS[character])
        elif character in "}]":
            self._closers.pop()
            self.ended = not self._closers
        else:
            self.in_string = character == '"'
        return True

    def _unfenced(self) -> str:
        text = self._before.strip().removeprefix(f"{_FENCE}json")
        return text.removeprefix(_FENCE).removesuffix(_FENCE).strip()
