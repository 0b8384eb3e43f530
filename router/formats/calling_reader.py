"""From the pieces of a reply's calls to their events, with indices and ids."""

import hashlib
from array import array
from collections.abc import Callable, Iterable
from functools import cached_property

from paceline.router.core.request import Request
from paceline.router.formats.call_syntax import CallPiece
from paceline.router.formats.chat_format import ReplyReader
from paceline.router.formats.events import Call
from paceline.router.formats.tool_set import ToolSet
from paceline.router.formats.whole_characters import WholeCharacters


class CallingReader(ReplyReader):
    """What the readers of replies with calls share. `call_id` is for a family with its own ids."""

    def __init__(
        self,
        request: Request,
        tools: ToolSet | None,
        call_id: Callable[[str, int], str] | None = None,
    ) -> None:
        super().__init__()
        self._request, self._tools, self._call_id = request, tools, call_id or self._hashed_id
        self._arguments = WholeCharacters()

    def _add_calls(self, pieces: Iterable[CallPiece]) -> None:
        for name, arguments in pieces:
            if name:
                self._end_arguments()
                self._add_event(Call("", self.calls, name, self._call_id(name, self.calls)))
                self.calls += 1
            self._add_arguments(self._arguments.push(arguments))

    def _end_arguments(self) -> None:
        self._add_arguments(self._arguments.flush())

    def _add_arguments(self, text: str) -> None:
        if text:
            self._add_event(Call(text, self.calls - 1))

    def _add_event(self, call: Call) -> None:
        if call.index == 0 or not (self._tools and self._tools.single):
            self._events.append(call)

    def _hashed_id(self, name: str, index: int) -> str:
        """Like the tokens, it follows from the request and its seed."""
        origin = f"{self._request.options.seed} {self._prompt_hash} {index + 1}"
        return f"call_{hashlib.sha256(origin.encode()).hexdigest()[:24]}"

    @cached_property
    def _prompt_hash(self) -> str:
        return hashlib.sha256(array("I", self._request.prompt)).hexdigest()
