"""A chat's logprobs are written from forms, which must say what plain JSON would."""

import json
import math

import pytest

from paceline.proto.inference_pb2 import Logprobs
from paceline.router.frontend.apis.shared.logprobs import chat_logprobs
from paceline.router.frontend.apis.shared.replies import to_long_json
from paceline.router.frontend.formats.tokenizer import Tokenizer
from tests.checkpoints import VOCAB_SIZE


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_every_token_is_spelled_with_its_own_logprob(granite, as_ids, count):
    tokenizer, best = Tokenizer(granite), [-(2**-30), -1.5, -math.inf][:count]
    assert {"%", '"', "\\", ","} <= set(map(tokenizer.spelling, range(VOCAB_SIZE)))

    def scored(token, logprob):
        spelled = f"token_id:{token}" if as_ids else tokenizer.spelling(token)
        data = list(tokenizer.bytes_of(token))
        return {"token": spelled, "logprob": max(logprob, -9999), "bytes": data}

    entries, expected = [], []
    for token in range(VOCAB_SIZE):
        rivals = [(token + 1 + rank) % VOCAB_SIZE for rank in range(count)]
        own = -token / 4 if token else -math.inf
        entries.append(Logprobs(token_id=token, logprob=own, top_ids=rivals, top_logprobs=best))
        expected.append({**scored(token, own), "top_logprobs": list(map(scored, rivals, best))})
    assert json.loads(to_long_json(chat_logprobs(entries, tokenizer, as_ids=as_ids))) == expected
