"""Reads a call whose values go bare between tags. Nothing escapes a tag that is part of a value.

So a closing tag ends a value only if what follows goes on as a call does: with the next parameter,
or with the call's own end and no stray end of a value after that. Under a grammar, the first
closing tag ends it.
"""

from abc import abstractmethod
from contextlib import suppress
from enum import Enum, auto

from paceline.router.frontend.formats.call_syntax import (
    CallReader,
    CallWriter,
    Cursor,
    CutShort,
    Reading,
    Unreadable,
    json_or,
    json_string,
)
from paceline.router.frontend.formats.syntaxes.json_calls import JsonCalls
from paceline.router.frontend.formats.syntaxes.loose_json import LooseJson, Write
from paceline.router.frontend.formats.syntaxes.parameters import (
    UNTYPED,
    Parameter,
    parameters_of,
    takes_nothing,
)
from paceline.router.frontend.formats.tool_set import ToolSet

_TRIAL = 512  # characters of an array or an object that are held, in case it proves to be none
_TELLING = 32  # characters at the start of a value that show whether it can only be text


class OpenCall:
    """Writes a call's arguments as JSON, from keys and values that come one by one.

    A key is written with the start of its value.
    """

    def __init__(self, tools: ToolSet, name: str, writer: CallWriter) -> None:
        self.name, self.enforced = name, name in tools.enforced
        self.keys: set[str] = set()
        self._parameters, self._writer = parameters_of(tools, name), writer
        self._head = self._on_trial = ""

    def is_due(self, key: str) -> bool:
        """Tells whether the call has yet to give the key, and the tool has it or declares none."""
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


class TaggedCalls(CallReader):
    """A subclass knows the tags. Each of its methods passes one, or else stays where it is."""

    end_value: str
    end_call: str
    padding = ""  # at both ends of a value
    tag_start = ""  # if the tags are text, and not tokens

    def __init__(self, tools: ToolSet) -> None:
        self.tools = tools

    @abstractmethod
    def take_tag(self, text: Cursor, tag: str) -> Reading[str]: ...

    @abstractmethod
    def take_head(self, text: Cursor) -> Reading[str]:
        """Gives the tool's name."""

    @abstractmethod
    def take_key(self, text: Cursor, call: OpenCall) -> Reading[str]:
        """Passes all that comes before a value. Slips are allowed only for a key that is due."""

    def read(self, text: Cursor, call: CallWriter) -> Reading[None]:
        """Models also fall back on JSON, for the whole call or for its arguments."""
        yield from text.spaces()
        if (yield from text.peek()) == "{":
            return (yield from JsonCalls().read(text, call))
        if not (name := (yield from self.take_head(text))):
            raise Unreadable
        call.begin(name)
        yield from text.spaces()
        if (yield from text.peek()) == "{":
            return (yield from self._read_object(text, call))
        return (yield from self._read_parameters(text, OpenCall(self.tools, name, call)))

    def _read_object(self, text: Cursor, call: CallWriter) -> Reading[None]:
        rest = yield from LooseJson(text, call.write, self.end_call).read()
        yield from text.spaces()
        is_over = (yield from text.peek()) in ("", text.closer)
        if not (is_over or (yield from self.take_tag(text, self.end_call))):
            raise Unreadable
        call.finish(rest)

    def _read_parameters(self, text: Cursor, call: OpenCall) -> Reading[None]:
        while key := (yield from self.take_key(text, call)):
            yield from _Value(self, text, call, call.add(key)).read()
            yield from text.spaces()
        yield from self._end_call(text, call)
        call.finish()

    def _end_call(self, text: Cursor, call: OpenCall) -> Reading[None]:
        start = text.position
        if (yield from self.take_tag(text, self.end_call)):
            with suppress(CutShort), text.looking_ahead():
                yield from text.spaces()
                if (yield from self.take_key(text, call)):
                    raise Unreadable
            if self.end_call == text.closer:
                text.go_back(start)
        elif (yield from text.peek()) != text.closer:
            with text.looking_ahead():
                is_over = (yield from text.peek()) in ("", text.opener)
                is_over = is_over or bool((yield from self.take_head(text)))
            if not is_over or not (call.keys or takes_nothing(self.tools, call.name)):
                raise Unreadable


class _End(Enum):
    NOT_HERE = auto()
    CLOSED = auto()  # by the value's own tag
    UNCLOSED = auto()  # the model left that out


class _Value:
    """Reads one value, and the tag that closes it."""

    def __init__(
        self, tags: TaggedCalls, text: Cursor, call: OpenCall, parameter: Parameter
    ) -> None:
        self._tags, self._text, self._call, self._parameter = tags, text, call, parameter
        self._has_grammar = bool(tags.tools.enforced)
        self._holds_closer = False  # so the lack of its own would leave two readings
        self._goes_on_to = 0  # a position before which it is known not to end

    def read(self) -> Reading[None]:
        text, call = self._text, self._call
        yield from text.take(self._tags.padding)
        if call.enforced and not self._parameter.is_bare:
            call.write((yield from LooseJson(text, call.write).read()))
            yield from text.spaces()
            yield from self._tags.take_tag(text, self._tags.end_value)
        elif self._has_grammar or self._parameter.may_be_text or not (yield from self._read_json()):
            text.enter_string()
            yield from self._read_bare()
            text.leave_string()

    def _read_json(self) -> Reading[bool]:
        """Streams an array or an object. One that soon proves to be none is left unread."""
        text, call, start = self._text, self._call, self._text.position
        yield from text.spaces()
        if (yield from text.peek()) in ("[", "{"):
            try:
                rest = yield from LooseJson(text, call.write_on_trial, self._tags.end_value).read()
                written = text.since(start)
                if self._tags.end_value in written and json_or(written, None) is None:
                    raise Unreadable  # a string that lacks its quote may have swallowed the tag
                yield from text.spaces()
                if (yield from self._take_end(at_line_start=True)) is not _End.NOT_HERE:
                    call.write(rest)
                    return True
            except Unreadable:
                pass
            call.take_back()
        text.go_back(start)
        return False

    def _read_bare(self) -> Reading[None]:
        text, value = self._text, _BareValue(self._parameter, self._call.write)
        while True:
            if plain := (yield from text.some(self._tags.tag_start)):
                value.add(plain)
                continue
            start = text.position
            end = yield from self._take_end(
                value.ends_line or (value.is_blank and not self._has_grammar)
            )
            if end is _End.CLOSED:
                return value.end(self._tags.padding)
            if end is _End.UNCLOSED:
                if value.is_blank:
                    raise Unreadable
                return value.end("\n")
            if (yield from self._at_quoted_call()):
                yield from self._read_quoted_call(value)
                continue
            if (yield from self._tags.take_tag(text, self._tags.end_value)):
                self._holds_closer = True
            else:
                text.skip()
            value.add(text.since(start))

    def _at_quoted_call(self) -> Reading[bool]:
        text, tags = self._text, self._tags
        if self._has_grammar or text.position < self._goes_on_to:
            return False
        with text.looking_ahead():
            if not (yield from tags.take_head(text)):
                return False
            yield from text.spaces()
            return bool((yield from tags.take_key(text, self._call)))

    def _read_quoted_call(self, value: "_BareValue") -> Reading[None]:
        """A value may show a whole call, whose tags are then that call's own."""
        text, tags, self._holds_closer = self._text, self._tags, True
        while not (end := (yield from tags.take_tag(text, tags.end_call))):
            if not (shown := (yield from text.some(tags.tag_start)) or (yield from text.next())):
                raise Unreadable
            value.add(shown)
        value.add(end)

    def _take_end(self, at_line_start: bool) -> Reading[_End]:
        text, tags, start = self._text, self._tags, self._text.position
        if start < self._goes_on_to:
            return _End.NOT_HERE
        is_closed = bool((yield from tags.take_tag(text, tags.end_value)))
        with text.looking_ahead():
            if self._has_grammar:
                ends = is_closed and (at_line_start or not tags.padding)
                ends = ends or not (yield from text.peek())
            else:
                yield from text.spaces()
                ends = yield from self._call_goes_on(is_closed, at_line_start)
        if not ends:
            text.go_back(start)
            return _End.NOT_HERE
        if self._holds_closer and not is_closed:
            raise Unreadable
        return _End.CLOSED if is_closed else _End.UNCLOSED

    def _call_goes_on(self, is_closed: bool, at_line_start: bool) -> Reading[bool]:
        """Tells whether what comes next is the rest of the call, and not more of the value."""
        text, tags = self._text, self._tags
        if key := (yield from tags.take_key(text, self._call)):
            is_mention = tags.tag_start and self._parameter.may_be_text and not at_line_start
            return is_closed or (self._call.is_due(key) and not is_mention)
        closers = ["value"] if is_closed else []
        try:
            for tag in dict.fromkeys((tags.end_call, text.closer)):
                if (yield from tags.take_tag(text, tag)):
                    closers.append(tag)
                    yield from text.spaces()
            if not (yield from text.peek()):
                return True
            if not closers or (self._holds_closer and not is_closed):
                return False
            if len(closers) > 1:
                return not (text.patient and (yield from self._ends_later()))
            return (yield from self._at_offered_call())
        except CutShort:
            if len(closers) > 1:
                return True
            raise

    def _at_offered_call(self) -> Reading[bool]:
        if self._text.opener != self._tags.start:
            yield from self._text.take_atom(self._text.opener)
            yield from self._text.spaces()
        return (yield from self._tags.take_head(self._text)) in self._tags.tools.callable

    def _ends_later(self) -> Reading[bool]:
        """Tells whether a value ends again before any other has begun."""
        text, tags = self._text, self._tags
        while True:
            if (yield from text.some(tags.tag_start)):
                continue
            start = text.position
            if (yield from tags.take_tag(text, tags.end_value)):
                yield from text.spaces()
                with text.looking_ahead():
                    ends_call = yield from tags.take_tag(text, tags.end_call)
                    if ends_call or (yield from tags.take_key(text, self._call)):
                        self._goes_on_to = start
                        return True
            elif (
                (yield from text.peek()) in ("", text.opener)
                or (yield from tags.take_head(text))
                or (yield from tags.take_key(text, self._call))
            ):
                return False
            else:
                text.skip()


class _BareValue:
    """Streams a value once it can only be a string.

    A last newline is held, as it may be padding.
    """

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
