"""Reads Gemma's calls: like JSON, but keys go bare, and a token quotes strings with no escapes."""

import re

from paceline.router.frontend.formats.call_syntax import (
    LONGEST_NAME,
    CallReader,
    CallWriter,
    Cursor,
    Reading,
    Unreadable,
    json_or,
    read_name,
)
from paceline.router.frontend.formats.syntaxes.json_calls import pass_closers
from paceline.router.frontend.formats.syntaxes.loose_json import QUOTES, LooseJson, Write, as_scalar
from paceline.router.frontend.formats.syntaxes.parameters import (
    UNTYPED,
    parameters_of,
    takes_nothing,
)
from paceline.router.frontend.formats.tool_set import ToolSet

CALL, QUOTE = "call:", '<|"|>'
_KEY = re.compile(r'[^:,{}\[\]"]')
_KEYWORD = re.compile(r'[^=:,{}\[\]"()]')  # in parentheses, as Python has it
_BARE_TEXT = {"}": re.compile(r"[^,{}\[\]]"), ")": re.compile(r"[^,{}\[\]()]")}


class GemmaCalls(CallReader):
    """Plain JSON is read too, anywhere in a call, and so are parentheses for its braces."""

    def __init__(self, tools: ToolSet) -> None:
        self._tools = tools

    def read(self, text: Cursor, call: CallWriter) -> Reading[None]:
        yield from text.spaces()
        is_labelled = yield from text.take(CALL)
        name = yield from read_name(text)
        if not (name and (is_labelled or name in self._tools.callable)):
            raise Unreadable
        yield from text.spaces()
        first = yield from text.peek()
        if first not in ("{", "(", text.closer) and (first or not takes_nothing(self._tools, name)):
            raise Unreadable
        call.begin(name)
        rest = "{}"
        if first in ("{", "("):
            if (yield from text.take("({")):
                text.position -= 1
            rest = yield from _Arguments(text, call.write, self._tools, name).read()
            yield from pass_closers(text, refused=(*QUOTES, QUOTE, "{"))
        call.finish(rest)


class _Arguments(LooseJson):
    """The schema overrules the model's quotes, or their lack, only if it allows no such type."""

    comma = ", "

    def __init__(self, text: Cursor, write: Write, tools: ToolSet, name: str) -> None:
        super().__init__(text, write)
        self._has_grammar = bool(tools.enforced)  # which lets a bare key start with an apostrophe
        self.quotes = (QUOTE, '"') if self._has_grammar else (QUOTE, *QUOTES)
        self._parameters = {} if name in tools.enforced else parameters_of(tools, name)

    def read(self) -> Reading[str]:
        yield from self._container(is_object=True)
        return "".join(self._held)

    def _member(self) -> Reading[None]:
        key = yield from self.read_key()
        parameter = self._parameters.get(key) if len(self._closers) == 1 else None
        first = yield from self._text.peek()
        if parameter and first in self.quotes and not parameter.may_be_text:
            self._write(parameter.as_json(json_or((yield from self._whole_string()), "")))
        elif parameter and first not in (*self.quotes, "{", "[", "("):
            self._write(parameter.as_json((yield from self._bare_text())))
        else:
            yield from self._value()

    def _gap(self) -> Reading[str]:
        yield from self._text.spaces()
        return ""

    def _colon(self) -> Reading[str]:
        yield from self._gap()
        if not (yield from self._text.take_atom(":", "=")):
            raise Unreadable
        yield from self._gap()
        return ": "

    def _bare_key(self) -> Reading[str]:
        is_keyword = self._closers[-1] == ")" or (yield from self._at_keyword())
        letters = _KEYWORD if is_keyword else _KEY
        if key := (yield from self._text.run(letters, LONGEST_NAME)).strip(" \t\r\n"):
            return key
        raise Unreadable

    def _at_keyword(self) -> Reading[bool]:
        """Whether a parameter and an equals sign come next. Any other key may hold that sign."""
        text, names = self._text, self._parameters
        with text.looking_ahead():
            key = yield from text.run(_KEYWORD, LONGEST_NAME)
            if (
                len(self._closers) > 1
                or key.strip() not in names
                or (yield from text.peek()) != "="
            ):
                return False
        return not any(name.startswith(f"{key}=") for name in names)

    def _bare_value(self) -> Reading[str]:
        return UNTYPED.as_json((yield from self._bare_text()))

    def _bare_text(self) -> Reading[str]:
        """A number or a literal ends where a key follows it, even with no comma."""
        text, start = self._text, self._text.position
        is_scalar = yield from self._scalar()
        if key := (yield from self._key_joined_to(text.since(start))):
            text.position -= len(key)
        elif not (is_scalar and (yield from self._follows_scalar())):
            yield from text.run(_BARE_TEXT.get(self._closers[-1], _BARE_TEXT["}"]))
        if not (written := text.since(start).strip()) or (yield from text.peek()) == QUOTE:
            raise Unreadable
        return written

    def _key_joined_to(self, word: str) -> Reading[str]:
        """The parameter with which the word ends, if a scalar is before it and a colon after."""
        if (yield from self._text.peek()) != ":":
            return ""
        keys = (key for key in self._parameters if word.endswith(key))
        return next((key for key in keys if as_scalar(word.removesuffix(key))), "")

    def _follows_scalar(self) -> Reading[bool]:
        with self._text.looking_ahead():
            return bool((yield from self._text.spaces())) and (yield from self._follows_value())

    def _ends_string(self, quote: str) -> Reading[bool]:
        return self._has_grammar or (yield from super()._ends_string(quote))
