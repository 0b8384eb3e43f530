"""Mixed streams that stay open while a test breaks the ranks under them."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.checkpoints import VOCAB_SIZE
from tests.support.clusters import essence, wait_until
from tests.support.responses import join_responses

_KINDS = [
    {"temperature": 1.2, "top_p": 0.9, "logprobs": 2},
    {"temperature": 1, "regex": "(the [a-z]{2,9} is (blue|green), ){40}"},
    {"logit_bias": {7: 9, 8: 9}},  # it repeats itself, so drafts are accepted
    {"frequency_penalty": 0.7, "prompt_logprobs": 1, "n": 2, "temperature": 0.5},
]


def mixed_requests(count=16, tokens=150):
    rng = random.Random(0)
    return [
        (
            rng.choices(range(2, VOCAB_SIZE - 4), k=rng.randint(1, 70)),
            {"max_tokens": tokens, "ignore_eos": True, "seed": seed, **_KINDS[seed % len(_KINDS)]},
        )
        for seed in range(count)
    ]


def stream_through(client, requests, fault, after_tokens):
    """Calls `fault` once the streams have so many tokens among them. Returns their essence."""
    seen, lock = [0], threading.Lock()

    def read(request):
        pieces = []
        for piece in client.stream(request[0], timeout=200, **request[1]):
            pieces.append(piece)
            with lock:
                before = seen[0]
                seen[0] += sum(len(choice.token_ids) for choice in piece.choices)
                if before < after_tokens <= seen[0]:
                    fault()
        return essence(join_responses(pieces))

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(read, requests))


def restarts(cluster):
    return cluster.metric("paceline:restarts_total")


def wait_for_recovery(cluster, count):
    wait_until(lambda: restarts(cluster) >= count and cluster.get("/health").is_success, 120)
