"""Tokenises a chat's prompt so that only the template's own markers become marker tokens.

What a client wrote must not spell a marker, in whatever way a template puts it together. So a break
goes into each would-be marker. The template sees it, and the tokenizer does not: see
`PromptEncoder.encode`. A needless break therefore changes no token.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Set
from functools import cached_property
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

import tokenizers

from paceline.router.frontend.off_loop import checkpoint

# JSON, repr, HTML escapes, trimming and changes of case all leave these characters alone. The first
# occurs once, so breaks never overlap, and it sorts early, so keys keep their order.
BREAK = "!^`~@"
_WINDOW = 1 << 16  # characters; a search holds the GIL, and its finds take memory

_TAG = re.compile(r"\s*[^\w\s].*[^\W\d_].*", re.DOTALL)
_BARRED = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>")
_NAMED = re.compile(r"""(?<=['"])[^'"\s]+(?=['"])|(?<=\.)\w+""")
_REMOVED = re.compile(
    r"""replace\((['"])(?P<replaced>[^'"\\]+)\1, *(?:''|"")"""
    r"""|split\((['"])(?P<separator>[^'"\\]{3,})\3"""
)
# Qwen's templates take a user's message in these tags for a result, even if they are no tokens.
_RESULT_TAG = "<tool_response>"
_BEFORE_A_QUOTE = tuple(" `'\"(")


def unescaped(text: str) -> str:
    """Returns the text as its senders wrote it, which is what limits count."""
    return text.replace(BREAK, "")


def markers_among(added: Collection[str], used: str) -> set[str]:
    """Finds the tags that occur in `used`, and any with bars. Words and other HTML are text."""

    def is_used(tag: str) -> bool:
        return tag in used or tag.replace("</", "<", 1) in used

    return {e for e in added if _BARRED.fullmatch(e) or (_TAG.fullmatch(e) and is_used(e))}


def encode_text(tokenizer: tokenizers.Tokenizer, text: str, *, add_bos: bool = False) -> list[int]:
    # Unlike encode, the batch call releases the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_bos)[0].ids)


class _Unmarked(NamedTuple):
    """The model's tokenizer without its markers, and with one token to hold their places."""

    tokenizer: tokenizers.Tokenizer
    placeholder: str  # random, and never shown, so that no client can write it
    real_ids: dict[int | None, int]  # of the other added tokens, which it numbers anew


class PromptEncoder:
    """Escapes clients' texts for a template, and tokenises what it makes of them.

    An escaped marker gets the tokens that it would if it were not in the added vocabulary.
    """

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, marker_ids: Set[int], template: str
    ) -> None:
        self._template = template
        self._tokenizer, self._added = tokenizer, tokenizer.get_added_tokens_decoder()
        self._ids = self._added.keys() & marker_ids
        self._markers = {self._added[each].content: each for each in self._ids}
        normalised = any(self._added[each].normalized for each in self._ids)
        self._has_lookalikes = normalised and tokenizer.normalizer is not None

    def escape(self, text: str) -> str:
        """Breaks up the spelling of markers, so that `encode` reads them as text."""
        return self._escaper.escape(text)

    def escape_reply(self, text: str, opener: str, closer: str) -> str:
        """Escapes an earlier reply, but keeps the markers of a thinking block at its start."""
        return self._escaper.escape_reply(text, opener, closer)

    def encode(self, escaped: str) -> list[int]:
        text = unescaped(escaped)
        if text != escaped and self._spelled.split(text) != self._split(escaped):
            return self._encode_around_markers(escaped)
        if not self._has_lookalikes:
            return encode_text(self._tokenizer, text)
        # A normaliser can make a marker of other characters, such as full-width ones.
        encoding = self._tokenizer.encode_batch([text], add_special_tokens=False)[0]
        ids = list(encoding.ids)
        for at, token in enumerate(ids):
            if token in self._ids:
                start, end = encoding.token_to_chars(at) or (0, 0)
                if self._added[token].content not in text[start:end]:
                    return self._encode_around_markers(escaped)
        return ids

    def _split(self, escaped: str) -> list[str]:
        """Returns texts and the template's markers, in turn."""
        return list(map(unescaped, self._unbroken.split(escaped)))

    def _encode_around_markers(self, escaped: str) -> list[int]:
        """Encodes it all in one piece, since some tokenizers treat a text's start specially."""
        parts = self._split(escaped)
        texts, markers = parts[::2], [self._markers[e] for e in parts[1::2]]
        for at, marker in enumerate(markers):
            if self._added[marker].lstrip:
                texts[at] = texts[at].rstrip()
            if self._added[marker].rstrip:
                texts[at + 1] = texts[at + 1].lstrip()
        tokenizer, placeholder, real_ids = self._unmarked
        held, waiting, ids = tokenizer.token_to_id(placeholder), iter(markers), []
        for token in encode_text(tokenizer, placeholder.join(texts)):
            if token == held:
                ids.append(next(waiting))
            elif token in real_ids:
                ids.append(real_ids[token])
            elif token in self._ids:
                ids += self._by_letter(token)
            else:
                ids.append(token)
        return ids

    def _by_letter(self, marker: int) -> list[int]:
        """Spells out a marker that is in the ordinary vocabulary too, where merges can reach it."""
        model, spelling = self._tokenizer.model, self._added[marker].content
        if spelling == getattr(model, "unk_token", None):
            return [marker]
        return [token.id for letter in spelling for token in model.tokenize(letter)]

    @cached_property
    def _escaper(self) -> "_Escaper":
        return _Escaper(self._markers, self._template)

    @cached_property
    def _spelled(self) -> re.Pattern[str]:
        return re.compile(f"({_any_of(self._markers)})")

    @cached_property
    def _unbroken(self) -> re.Pattern[str]:
        """The break in a marker of one character comes after it."""
        return re.compile(f"{self._spelled.pattern}(?!{re.escape(BREAK)})")

    @cached_property
    def _unmarked(self) -> _Unmarked:
        """The copy shares the model, as copying that would hold the GIL for up to a second."""
        made, placeholder = tokenizers.Tokenizer(self._tokenizer.model), f"<{secrets.token_hex()}>"
        made.normalizer = self._tokenizer.normalizer
        made.pre_tokenizer = self._tokenizer.pre_tokenizer
        others = {at: token for at, token in self._added.items() if at not in self._ids}
        made.add_tokens([*others.values(), tokenizers.AddedToken(placeholder, normalized=False)])
        real_ids = {made.token_to_id(token.content): at for at, token in others.items()}
        return _Unmarked(made, placeholder, real_ids)


class _Escaper:
    """Breaks markers in any case of letters, since templates change that too."""

    def __init__(self, markers: Iterable[str], template: str) -> None:
        self._markers = sorted({each.lower() for each in (*markers, BREAK, _RESULT_TAG)})
        self._longest = max(map(len, self._markers))
        starts = [
            f"{re.escape(first)}(?={_any_of(each[1:] for each in group)})"
            for first, group in groupby(self._markers, key=lambda each: each[0])
        ]
        self._start = re.compile("|".join(starts), re.IGNORECASE)
        opener = f"[{re.escape(''.join({each[0] for each in self._markers}))}]"
        self._opener = re.compile(opener, re.IGNORECASE)
        removed = {found["replaced"] or found["separator"] for found in _REMOVED.finditer(template)}
        self._removed = sorted(removed)
        self._opener_outside = re.compile(f"{_any_of(removed)}|(?P<opener>{opener})")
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
                places.update(found.end() for found in openers if found["opener"])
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
        """Finds where a marker starts that the next text could finish."""
        end = len(text.rstrip())
        for found in self._opener.finditer(text, max(end - self._longest, 0), end):
            begun = text[found.start() : end].lower()
            at = bisect_left(self._markers, begun)
            if at < len(self._markers) and self._markers[at].startswith(begun):
                yield found.end()

    def _at_the_start(self, text: str) -> Iterator[int]:
        """Finds where a marker's inside ends. Some templates make a tag of each key in a schema."""
        start = len(text) - len(text.lstrip())
        head = text[start : start + self._longest].rstrip()
        for found in self._stem_end.finditer(head):
            if head[: found.start()].lower() in self._stems:
                yield start + found.start()


def _any_of(spellings: Iterable[str]) -> str:
    """Makes a pattern for the longest match. It is a trie, as there may be thousands of markers."""
    if not (ordered := sorted(set(spellings))):
        return "(?!)"
    if len(ordered) == 1:
        return re.escape(ordered[0])
    pairs = zip(ordered[0], ordered[-1], strict=False)
    shared = "".join(first for first, _ in takewhile(lambda pair: len(set(pair)) == 1, pairs))
    rests = [each[len(shared) :] for each in ordered]
    branches = [_any_of(group) for _, group in groupby(rests, key=lambda rest: rest[:1])]
    return f"{re.escape(shared)}(?:{'|'.join(reversed(branches))})"
