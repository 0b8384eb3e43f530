"""Turns text into token ids and back, with the model's own tokenizer."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import tokenizers

from paceline.common.errors import StartupError
from paceline.common.vocabulary import (
    LETTER_OF_BYTE,
    added_tokens,
    tokenizer_description,
    vocabulary_file,
)
from paceline.router.frontend.formats.escaping import PromptEncoder, encode_text

_BYTE_OF = {letter: byte for byte, letter in LETTER_OF_BYTE.items()}

T = TypeVar("T")


class _ByToken(dict[int, T]):
    """Remembers a function's result for each token. Another process can be given a copy."""

    def __init__(self, function: Callable[[int], T]) -> None:
        self._function = function

    def __missing__(self, token: int) -> T:
        return self.setdefault(token, self._function(token))


class Tokenizer:
    """Wraps the model's tokenizer. An `optional` one that is absent has a token for each byte."""

    def __init__(self, folder: Path, *, optional: bool = False) -> None:
        absent = optional and not vocabulary_file(folder).exists()
        self._inner = _bytes_only() if absent else _load(folder)
        added = self._inner.get_added_tokens_decoder()
        self._added = frozenset(added)
        self.is_byte_level = isinstance(self._inner.decoder, tokenizers.decoders.ByteLevel)
        # Replies ask for these at every token. Each holds at most the vocabulary.
        self.text_anywhere = _ByToken(self._text_anywhere).__getitem__
        self.spelling = _ByToken(self._spelling).__getitem__
        self.characters_begun = _ByToken(self._characters_begun).__getitem__
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        newlines = {token for text in ("\n", "\n\n") for token in encode_text(self._inner, text)}
        self.newline_ids = sorted(t for t in newlines if set(self.bytes_of(t)) == {ord("\n")})

    def encode(self, text: str, *, add_bos: bool = True) -> list[int]:
        """Encodes a plain prompt, with whatever start token the model expects."""
        return encode_text(self._inner, text, add_bos=add_bos)

    def added_id(self, text: str) -> int | None:
        """Returns the id of the added token that is spelled so, if there is one."""
        found = self._inner.token_to_id(text)
        return found if found in self._added else None

    def prompt_encoder(self, marker_ids: Iterable[int], template: str) -> PromptEncoder:
        """`marker_ids` are the added tokens that shape its chats, beside the special ones."""
        return PromptEncoder(self._inner, self.special_ids.union(marker_ids), template)

    def decode(self, tokens: Sequence[int], keep_special: bool = False) -> str:
        return str(self._inner.decode(list(tokens), not keep_special))

    def decode_long(self, tokens: Sequence[int]) -> str:
        """Decodes with the special tokens, and without holding the GIL."""
        return str(self._inner.decode_batch([list(tokens)], False)[0])

    def bytes_of(self, token: int) -> bytes:
        """Returns what the token adds to a text, which may be part of a character."""
        piece = self._inner.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self.is_byte_level:
            return bytes(_BYTE_OF.get(letter, 0x3F) for letter in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    def _text_anywhere(self, token: int) -> str:
        """Returns its text after any whole character, or "" if that depends on its neighbours."""
        text = self.decode([token], True) if self.is_byte_level else ""
        return "" if "\ufffd" in text else text

    def _characters_begun(self, token: int) -> int:
        return sum(byte & 0xC0 != 0x80 for byte in self.bytes_of(token))

    def _spelling(self, token: int) -> str:
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def read_added_tokens(folder: Path, vocab_size: int) -> dict[str, int]:
    """Maps the spelling of each added token that the model can write to its id."""
    tokens = added_tokens(folder)
    return {token["content"]: token["id"] for token in tokens if token["id"] < vocab_size}


def _load(folder: Path) -> tokenizers.Tokenizer:
    description = tokenizer_description(folder)
    try:
        loaded = tokenizers.Tokenizer.from_str(description)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"cannot read {vocabulary_file(folder)}: {error}") from None
    loaded.no_truncation()
    loaded.no_padding()
    return loaded


def _bytes_only() -> tokenizers.Tokenizer:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: index for index, letter in enumerate(alphabet)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    return made
