"""Spells speech tokens, which are several ids each.

A text model's token is an id. A speech model's is a row of ids, one for each codebook. Messages
hold the ids; a history packs each row into one integer, so its length and slices count positions.
"""

from array import array
from collections.abc import Sequence

from paceline.proto.control_pb2 import Speech
from paceline.proto.wire_pb2 import SamplingParameters

SAMPLE_RATE = 24_000
LONGEST_CHUNK = 64  # frames that the codec turns into audio at once


def pack(ids: Sequence[int], codebooks: int) -> Sequence[int]:
    """Turns each row of ids into one integer. `unpack` undoes it."""
    if codebooks <= 1:
        return ids
    data, size = array("I", ids).tobytes(), 4 * codebooks
    return [int.from_bytes(data[at : at + size]) for at in range(0, len(data), size)]


def unpack(tokens: Sequence[int], codebooks: int) -> Sequence[int]:
    if codebooks <= 1:
        return tokens
    return array("I", b"".join(token.to_bytes(4 * codebooks) for token in tokens)).tolist()


def admission_ids(history: Sequence[int], parameters: SamplingParameters) -> Sequence[int]:
    """A history as an Admission with these parameters holds it."""
    return unpack(history, parameters.codebooks)


class SpeechIds:
    """Converts between codes, text tokens and the rows of a speech model's embedding table.

    The table holds each codebook's codes, then a blank, then the text's tokens. A position's
    embedding is the sum of its ids' rows, and the blank's row is zero.
    """

    def __init__(self, speech: Speech) -> None:
        self.codebooks, self.codes = speech.codebooks, speech.codes
        self.boc, self.eoc = speech.codes - 2, speech.codes - 1
        self._blank = speech.codebooks * speech.codes

    def of_text(self, tokens: Sequence[int]) -> list[int]:
        blanks = [self._blank] * (self.codebooks - 1)
        return [each for token in tokens for each in (self._blank + 1 + token, *blanks)]

    def of_codes(self, rows: Sequence[Sequence[int]]) -> list[int]:
        return [book * self.codes + code for row in rows for book, code in enumerate(row)]

    def rows_of(self, ids: Sequence[int]) -> list[list[int]]:
        codes, size = [each % self.codes for each in ids], self.codebooks
        return [codes[at : at + size] for at in range(0, len(codes), size)]
