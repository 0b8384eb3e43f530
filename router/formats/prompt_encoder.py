"""Tokenises a chat's prompt, in which only the template's own markers are tokens."""

import re
import secrets
from collections.abc import Set
from functools import cached_property
from typing import NamedTuple

import tokenizers

from paceline.router.formats.escaping import BREAK, Escaper, any_of, unescaped


def encode_text(tokenizer: tokenizers.Tokenizer, text: str, *, add_bos: bool = False) -> list[int]:
    # Unlike encode, the batch call releases the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_bos)[0].ids)


class _Unmarked(NamedTuple):
    """The model's tokenizer without its markers, and with one token to hold their places."""

    tokenizer: tokenizers.Tokenizer
    placeholder: str  # random, and never shown, so that no client can write it
    real_ids: dict[int | None, int]  # of the other added tokens, which it numbers anew


class PromptEncoder:
    """An escaped marker gets the tokens that it would if it were not in the added vocabulary."""

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, marker_ids: Set[int], template: str
    ) -> None:
        self._template = template
        self._tokenizer, self._added = tokenizer, tokenizer.get_added_tokens_decoder()
        self._ids = self._added.keys() & marker_ids
        self._markers = {self._added[each].content: each for each in self._ids}
        normalised = any(self._added[each].normalized for each in self._ids)
        self._has_lookalikes = normalised and tokenizer.normalizer is not None

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(self._markers, self._template)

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
        """Texts and the template's markers, in turn."""
        return list(map(unescaped, self._unbroken.split(escaped)))

    def _encode_around_markers(self, escaped: str) -> list[int]:
        """In one piece, since some tokenizers treat the start of a text specially."""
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
        """For one that is in the ordinary vocabulary too, where merges can reach it."""
        model, spelling = self._tokenizer.model, self._added[marker].content
        if spelling == getattr(model, "unk_token", None):
            return [marker]
        return [token.id for letter in spelling for token in model.tokenize(letter)]

    @cached_property
    def _spelled(self) -> re.Pattern[str]:
        return re.compile(f"({any_of(self._markers)})")

    @cached_property
    def _unbroken(self) -> re.Pattern[str]:
        """The break in a marker of one character comes after it."""
        return re.compile(f"{self._spelled.pattern}(?!{re.escape(BREAK)})")

    @cached_property
    def _unmarked(self) -> _Unmarked:
        """It shares the model, as a copy would hold the GIL for up to a second."""
        made, placeholder = tokenizers.Tokenizer(self._tokenizer.model), f"<{secrets.token_hex()}>"
        made.normalizer = self._tokenizer.normalizer
        made.pre_tokenizer = self._tokenizer.pre_tokenizer
        others = {at: token for at, token in self._added.items() if at not in self._ids}
        made.add_tokens([*others.values(), tokenizers.AddedToken(placeholder, normalized=False)])
        real_ids = {made.token_to_id(token.content): at for at, token in others.items()}
        return _Unmarked(made, placeholder, real_ids)
