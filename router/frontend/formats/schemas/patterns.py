"""Translates an ECMAScript pattern to patterns in Rust's syntax, all of which must match."""

import re
from itertools import pairwise
from typing import NamedTuple

from paceline.router.frontend.formats.schemas.document import Unenforceable

PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)"  # how pydantic 2.12's patterns for a Decimal start
# Look-aheads that libraries write, each with a pattern that matches nothing more.
_KNOWN = {
    PYDANTIC_DECIMAL + r"[+-]?0*\d*\.?\d*$": r"^[+-]?\d+(\.\d+)?$",
    # zod's email and duration
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$": r"^([\w'+-]+\.)*[\w'+-]*[\w+-]@([A-Za-z\d][A-Za-z\d-]*\.)+[A-Za-z]{2,}$",
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?"
    r"(\d+([.,]\d+)?S)?)?)$": r"^(?=PT?\d)(?=.*[^T]$)P(\d+W|(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",
}
_ESCAPE = r"\\(?:[pPux]\{[^{}]{0,64}\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[A-Za-z]|.)"
_IN_CLASS = re.compile(rf"{_ESCAPE}|\[:\^?[a-z]+:\]|.", re.DOTALL)
_PIECE = re.compile(
    rf"(?P<escape>{_ESCAPE})"
    r"|(?P<set>\[(?:\\.|\[:\^?[a-z]+:\]|[^\]\\])*+\])|(?P<unclosed>\[.*)"
    r"|(?P<flags>\(\?[isuU-]+\))"
    r"|(?P<group>\((?:\?(?:<?[=!]|P?<\w+>|[isuU-]*:))?)"
    r"|(?P<repeat>[*+?]|\{\d{1,9}(?:,\d{0,9})?\})"
    r"|.",
    re.DOTALL,
)
_SURROGATE_PAIR = re.compile(
    r"\\u(?P<high>d[89ab][0-9a-f]{2})\\u(?P<low>d[c-f][0-9a-f]{2})", re.IGNORECASE
)
_MOST_NESTING = 50


class _Term(NamedTuple):
    text: str
    starts: bool = False  # it holds an anchor to the start
    ends: bool = False


def rust_patterns(pattern: str) -> list[str]:
    pattern = _SURROGATE_PAIR.sub(_join_pair, _KNOWN.get(pattern, pattern))
    return _Parser(pattern).patterns()


class _Parser:
    """llguidance takes anchors only at a pattern's edges, and no other assertion.

    A look-ahead at the very start is a second pattern for the same string, and becomes that.
    """

    def __init__(self, pattern: str) -> None:
        self._pieces = list(_PIECE.finditer(pattern))[::-1]
        # ECMAScript's dot excludes more than Rust's, unless a flag has it match everything.
        self._dot = "." if re.search(r"\(\?[iuU]*s", pattern) else r"[^\n\r]"

    def patterns(self) -> list[str]:
        ahead = []
        if [piece[0] for piece in self._pieces[-2:]] == ["(?=", "^"]:
            start = self._pieces.pop()
            while self._next() == "(?=":
                self._pieces.pop()
                ahead.append("^" + self._group("(?:", 1).text)
            self._pieces.append(start)
        options = self._options(0)
        if self._pieces:
            raise Unenforceable("its brackets do not pair up")
        if ahead and len(options) > 1:
            raise Unenforceable("it looks ahead")
        return ["|".join(option.text for option in options), *ahead]

    def _next(self) -> str:
        return self._pieces[-1][0] if self._pieces else ""

    def _options(self, depth: int) -> list[_Term]:
        options = [self._sequence(depth)]
        while self._next() == "|":
            self._pieces.pop()
            options.append(self._sequence(depth))
        return options

    def _sequence(self, depth: int) -> _Term:
        terms: list[_Term] = []
        flags = ""
        while self._next() not in ("", "|", ")"):
            piece = self._pieces.pop()
            if piece.lastgroup == "flags" and not terms:
                flags += piece[0]
            elif piece.lastgroup != "repeat":
                terms.append(self._term(piece, depth))
            elif not terms or terms[-1].starts or terms[-1].ends:
                raise Unenforceable("it repeats nothing, or an anchor, or sets an unknown flag")
            else:
                terms.append(_Term(piece[0]))
        if any(
            (a.ends and b.text != "$") or (b.starts and a.text != "^") for a, b in pairwise(terms)
        ):
            raise Unenforceable("it has an anchor in its middle")
        text = flags + "".join(term.text for term in terms)
        return _Term(text, any(t.starts for t in terms), any(t.ends for t in terms))

    def _term(self, piece: re.Match[str], depth: int) -> _Term:
        match piece.lastgroup, piece[0]:
            case _, "^" | r"\A":
                return _Term("^", starts=True)
            case _, "$" | r"\z" | r"\Z":
                return _Term("$", ends=True)
            case _, ".":
                return _Term(self._dot)
            case ("unclosed", _) | (_, "\\"):
                raise Unenforceable("it breaks off")
            case _, "{" | "}" | "]" as literal:
                return _Term("\\" + literal)
            case "group", "(?=" | "(?!" | "(?<=" | "(?<!":
                raise Unenforceable("it looks ahead or behind")
            case "group", opener:
                return self._group("(?:" if opener.endswith(">") else opener, depth + 1)
            case "escape", text:
                return _Term(_escape(text))
            case "set", text:
                return _Term(_set(text))
        return _Term(piece[0])

    def _group(self, opener: str, depth: int) -> _Term:
        if depth > _MOST_NESTING:
            raise Unenforceable(f"it is nested more than {_MOST_NESTING} deep")
        options = self._options(depth)
        if not self._pieces:
            raise Unenforceable("its brackets do not pair up")
        self._pieces.pop()
        text = opener + "|".join(option.text for option in options) + ")"
        return _Term(text, any(o.starts for o in options), any(o.ends for o in options))


def _join_pair(pair: re.Match[str]) -> str:
    character = bytes.fromhex(pair["high"] + pair["low"]).decode("utf-16-be")
    return rf"\x{{{ord(character):x}}}"


def _escape(text: str) -> str:
    letter = text[1]
    if re.fullmatch(r"\\u[dD][89a-fA-F]..", text):
        raise Unenforceable("it names half of a surrogate pair")
    if letter == "c" and len(text) == 3:
        return rf"\x{ord(text[2]) % 32:02x}"
    if letter in "bBk123456789":
        raise Unenforceable("it has a word boundary or a back-reference")
    if len(text) > 2 or letter in "dDwWsSfnrtvpP":
        return text
    if letter == "0":
        return r"\x00"
    return text if letter in r"\.+*?()|[]{}^$-" else _in_set(letter)


def _in_set(character: str) -> str:
    # Rust reads these as operations on sets.
    return "\\" + character if character in "[&~" else character


def _set(text: str) -> str:
    if text in ("[]", "[^]"):
        return r"[^\s\S]" if text == "[]" else r"[\s\S]"
    parts = [""]
    for part in _IN_CLASS.findall(text[1:-1]):
        if part.startswith("\\"):
            parts.append(r"\x08" if part == r"\b" else _escape(part))
        elif part == "-" == parts[-1]:
            parts.append(r"\-")
        else:
            parts.append(_in_set(part) if len(part) == 1 else part)
    return f"[{''.join(parts)}]"
