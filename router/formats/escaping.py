"""Keeps what a client wrote from spelling a marker, in whatever way a template puts it together.

A break goes into each would-be marker. The template sees it, and the tokenizer does not: see
`Tokenizer.encode_rendered`. A needless break therefore changes no token.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby, pairwise, takewhile

from paceline.router.core.slow_work import checkpoint

# JSON, repr, HTML escapes, trimming and changes of case all leave these characters alone. The first
# occurs once, so breaks never overlap, and it sorts early, so keys keep their order.
BREAK = "!^`~@"
_WINDOW = 1 << 16  # characters; a search holds the GIL, and its finds take memory

_TAG = re.compile(r"\s*[^\w\s].*[^\W\d_].*", re.DOTALL)
_BARRED = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>")
_NAMED = re.compile(r"""(?<=['"])[^'"\s]+(?=['"])|(?<=\.)\w+""")
_REMOVED = re.compile(r"""replace\((['"])([^'"\\]+)\1, *(?:''|"")|split\((['"])([^'"\\]{3,})\3""")
# Qwen's templates take a user's message in these tags for a result, even if they are no tokens.
_RESULT_TAG = "<tool_response>"
_BEFORE_A_QUOTE = tuple(" `'\"(")


def unescaped(text: str) -> str:
    """As its senders wrote it, which is what limits count."""
    return text.replace(BREAK, "")


def markers_among(added: Collection[str], used: str) -> set[str]:
    """Tags that occur in `used`, and any with bars. Words, spaces and other HTML are text."""

    def is_used(tag: str) -> bool:
        return tag in used or tag.replace("</", "<", 1) in used

    return {e for e in added if _BARRED.fullmatch(e) or (_TAG.fullmatch(e) and is_used(e))}


def any_of(spellings: Iterable[str]) -> str:
    """A pattern for the longest. It is a trie, as vocabularies reserve thousands of markers."""
    if not (ordered := sorted(set(spellings))):
        return "(?!)"
    if len(ordered) == 1:
        return re.escape(ordered[0])
    pairs = zip(ordered[0], ordered[-1], strict=False)
    shared = "".join(first for first, _ in takewhile(lambda pair: len(set(pair)) == 1, pairs))
    rests = [each[len(shared) :] for each in ordered]
    branches = [any_of(group) for _, group in groupby(rests, key=lambda rest: rest[:1])]
    return f"{re.escape(shared)}(?:{'|'.join(reversed(branches))})"


class Escaper:
    """Breaks markers in any case of letters, since templates change that too."""

    def __init__(self, markers: Iterable[str], template: str) -> None:
        self._markers = sorted({each.lower() for each in (*markers, BREAK, _RESULT_TAG)})
        self._longest = max(map(len, self._markers))
        starts = [
            f"{re.escape(first)}(?={any_of(each[1:] for each in group)})"
            for first, group in groupby(self._markers, key=lambda each: each[0])
        ]
        self._start = re.compile("|".join(starts), re.IGNORECASE)
        opener = f"[{re.escape(''.join({each[0] for each in self._markers}))}]"
        self._opener = re.compile(opener, re.IGNORECASE)
        removed = {found[2] or found[4] for found in _REMOVED.finditer(template)}
        self._removed = sorted(removed)
        self._opener_outside = re.compile(f"{any_of(removed)}|({opener})")
        self._stems = {m[i:-j] for m in self._markers for i in (1, 2) for j in (1, 2)} - {""}
        closers = {letter for each in self._markers for letter in each[-2:] if not letter.isalnum()}
        self._stem_end = re.compile(rf"(?=[{re.escape(''.join(closers))}])|\Z")
        self._named = frozenset(_NAMED.findall(template))

    def escape(self, text: str) -> str:
        edges = list(self._at_the_end(text))
        if text not in self._named:  # or the template would not know its own keys and values
            edges += self._at_the_start(text)
        # What the template leaves of such a text may close up into a marker.
        shrinks = any(each in text for each in self._removed)
        parts = []
        for start in range(0, len(text), _WINDOW):
            checkpoint()
            stop = min(start + _WINDOW, len(text))
            reach = max(start - self._longest, 0), stop + self._longest
            places = {*edges, *(found.end() for found in self._start.finditer(text, *reach))}
            if shrinks:
                openers = self._opener_outside.finditer(text, *reach)
                places.update(found.end() for found in openers if found[1])
            cuts = [start, *sorted(each for each in places if start < each <= stop), stop]
            parts.append(BREAK.join(text[left:right] for left, right in pairwise(cuts)))
        return "".join(parts)

    def escape_reply(self, text: str, opener: str, closer: str) -> str:
        """Keeps the markers of a thinking block that starts it. The prompt may have opened that."""
        thought, closed, answer = text.partition(closer)
        space, opened, inside = thought.partition(opener)
        if opened and not space.strip():
            return space + opener + self.escape(inside) + closed + self.escape(answer)
        if opened or thought.endswith(_BEFORE_A_QUOTE):
            return self.escape(text)
        return self.escape(thought) + closed + self.escape(answer)

    def _at_the_end(self, text: str) -> Iterator[int]:
        """Where a marker starts that the next text could finish."""
        end = len(text.rstrip())
        for found in self._opener.finditer(text, max(end - self._longest, 0), end):
            begun = text[found.start() : end].lower()
            at = bisect_left(self._markers, begun)
            if at < len(self._markers) and self._markers[at].startswith(begun):
                yield found.end()

    def _at_the_start(self, text: str) -> Iterator[int]:
        """Where a marker's inside ends. Some templates make a tag of each key in a schema."""
        start = len(text) - len(text.lstrip())
        head = text[start : start + self._longest].rstrip()
        for found in self._stem_end.finditer(head):
            if head[: found.start()].lower() in self._stems:
                yield start + found.start()
