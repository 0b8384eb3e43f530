"""The token sequences that a request's `bad_words` rule out."""

from collections.abc import Sequence

from paceline.proto.inference_pb2 import TokenIds
from paceline.router.core.errors import InvalidRequest, check_count
from paceline.router.formats.tokenizer import Tokenizer

MAX_BAD_WORDS = 256
MAX_BAD_WORD_CHARACTERS = 128


def bad_word_tokens(words: Sequence[str], tokenizer: Tokenizer) -> list[TokenIds]:
    """A word has other tokens after a space than at the start of a line, so both are barred."""
    check_count("bad_words", words, MAX_BAD_WORDS)
    if not all(0 < len(word.lstrip()) <= MAX_BAD_WORD_CHARACTERS for word in words):
        raise InvalidRequest(
            f"each of bad_words must have 1 to {MAX_BAD_WORD_CHARACTERS} characters", "bad_words"
        )
    spellings = (space + word.lstrip() for word in words for space in ("", " "))
    encoded = (tokenizer.encode(each, add_bos=False) for each in spellings)
    return [TokenIds(ids=ids) for ids in encoded if ids]
