"""Writes a call's arguments as JSON, from keys and values that come one by one."""

from paceline.router.formats.call_syntax import CallWriter, json_string
from paceline.router.formats.cursor import Unreadable
from paceline.router.formats.syntaxes.loose_json import Write
from paceline.router.formats.syntaxes.parameters import UNTYPED, Parameter, parameters_of
from paceline.router.formats.tool_set import ToolSet

_TRIAL = 512  # characters of an array or an object that are held, in case it proves to be none
_TELLING = 32  # characters at the start of a value that show whether it can only be text


class OpenCall:
    """A key is written with the start of its value."""

    def __init__(self, tools: ToolSet, name: str, writer: CallWriter) -> None:
        self.name, self.enforced = name, name in tools.enforced
        self.keys: set[str] = set()
        self._parameters, self._writer = parameters_of(tools, name), writer
        self._head = self._on_trial = ""

    def is_due(self, key: str) -> bool:
        """Whether the call has yet to give it, and the tool has it or declares none at all."""
        return (key in self._parameters or not self._parameters) and key not in self.keys

    def add(self, key: str) -> Parameter:
        self._head = f"{', ' if self.keys else '{'}{json_string(key)}: "
        self.keys.add(key)
        return self._parameters.get(key, UNTYPED)

    def write(self, text: str) -> None:
        self._writer.write(self._head + self._on_trial + text)
        self._head = self._on_trial = ""

    def write_on_trial(self, text: str) -> None:
        self._on_trial += text
        if not self._head or len(self._on_trial) > _TRIAL:
            self.write("")

    def take_back(self) -> None:
        """Forgets what was written on trial."""
        if not self._head:
            raise Unreadable
        self._on_trial = ""

    def finish(self) -> None:
        self._writer.finish("}" if self.keys else "{}")


class BareValue:
    """It streams once it can only be a string. A last newline is held, as it may be padding."""

    def __init__(self, parameter: Parameter, write: Write) -> None:
        self._parameter, self._write = parameter, write
        self.is_blank, self.ends_line = True, False
        self._held: list[str] = []
        self._start, self._streams = "", False
        self._stream_if_text()

    def add(self, text: str) -> None:
        self.is_blank = self.is_blank and text.isspace()
        if self.ends_line:
            text = "\n" + text
        self.ends_line = text.endswith("\n")
        self._add(text.removesuffix("\n"))

    def end(self, padding: str) -> None:
        if self.ends_line and not padding:
            self._add("\n")
        self._write('"' if self._streams else self._parameter.as_json("".join(self._held)))

    def _add(self, text: str) -> None:
        if self._streams:
            self._write(json_string(text)[1:-1])
            return
        self._held.append(text)
        if len(self._start) < _TELLING:
            self._start = (self._start + text)[:_TELLING]
            self._stream_if_text()

    def _stream_if_text(self) -> None:
        if self._parameter.must_be_text(self._start):
            self._streams = True
            self._write(json_string("".join(self._held))[:-1])
