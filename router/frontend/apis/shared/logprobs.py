"""Writes logprobs as JSON. A reply has up to 21 for each token, so each must cost very little."""

from collections.abc import Callable, Iterable
from functools import cache, lru_cache

from msgspec import Raw
from msgspec.json import encode

from paceline.proto.inference_pb2 import Logprobs
from paceline.router.frontend.formats.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


def speller(tokenizer: Tokenizer, *, as_ids: bool) -> Callable[[int], str]:
    return "token_id:{}".format if as_ids else tokenizer.spelling


def best_logprobs(entry: Logprobs, count: int | None = None) -> list[float]:
    """Returns the logprobs of the best tokens, as JSON can hold them."""
    logprobs = entry.top_logprobs[:count]
    if logprobs and logprobs[-1] < LOWEST_LOGPROB:
        return [max(each, LOWEST_LOGPROB) for each in logprobs]
    return logprobs


def chat_logprobs(entries: Iterable[Logprobs], tokenizer: Tokenizer, *, as_ids: bool) -> list[Raw]:
    """Encodes each entry in the shape that chats and Responses share."""
    form_of, encoded = _forms(tokenizer, as_ids), []
    for entry in entries:
        best = b",".join(map(form_of, entry.top_ids[:]))  # A slice is far quicker to walk.
        form = b'%b,"top_logprobs":[%b]}' % (form_of(entry.token_id).removesuffix(b"}"), best)
        logprobs = encode([max(entry.logprob, LOWEST_LOGPROB), *best_logprobs(entry)])
        encoded.append(Raw(form % tuple(logprobs[1:-1].split(b","))))
    return encoded


@lru_cache(maxsize=2)  # A server has one tokenizer, and two ways to spell.
def _forms(tokenizer: Tokenizer, as_ids: bool) -> Callable[[int], bytes]:
    """A token's *form* is its JSON with `%b` for its logprob. At most the vocabulary's are kept."""
    spell = speller(tokenizer, as_ids=as_ids)

    @cache
    def form_of(token: int) -> bytes:
        spelled, data = spell(token).replace("%", "%%"), list(tokenizer.bytes_of(token))
        return encode({"token": spelled, "logprob": Raw(b"%b"), "bytes": data})

    return form_of
