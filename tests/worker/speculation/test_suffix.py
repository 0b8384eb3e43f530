import random

import pytest

from paceline.proto.wire_pb2 import Admission
from paceline.worker.speculation.drafters.copiers import SuffixDrafter
from paceline.worker.speculation.drafters.drafter import DraftOrder

PROMPT, REPLY = list(range(100, 150)), list(range(200, 240))


def admit(drafter, prompt, salt="", max_drafts=15, shares=True):
    options = {"cache_salt": salt, "max_drafts": max_drafts}
    admission = Admission(parameters={"prompt_length": len(prompt), "options": options})
    admission.parameters.shares_replies = shares
    drafter.admit(admission, tokens := list(prompt))
    return tokens


def store(drafter, prompt, reply, **options):
    admit(drafter, prompt, **options).extend(reply)
    drafter.release(0)


def ask(drafter, history, salt="", **options):
    (proposal,) = drafter.propose([DraftOrder(0, admit(drafter, history, salt, **options), 8)])
    drafter.release(0)
    return list(proposal.tokens), proposal.confidence


@pytest.fixture
def drafter():
    store(new := SuffixDrafter(1024), PROMPT, REPLY)
    return new


def test_a_retry_is_drafted_from_its_first_token_to_its_last(drafter):
    assert ask(drafter, PROMPT) == (REPLY[:8], 32)
    assert ask(drafter, [1, 2, *REPLY[30:37]]) == (REPLY[37:], 7)
    assert ask(drafter, PROMPT + REPLY) == ask(drafter, [1, *REPLY[:2]]) == ([], 0)


def test_a_request_that_names_no_scope_neither_reads_nor_adds(drafter):
    assert ask(drafter, PROMPT, shares=False) == ([], 0)
    store(drafter, REPLY[::-1], PROMPT[::-1], shares=False)
    assert ask(drafter, REPLY[::-1]) == ([], 0)


def test_the_longest_match_wins_over_the_latest(drafter):
    store(drafter, [7], [*REPLY[10:14], 1, 2, 3])
    assert ask(drafter, [9, *REPLY[10:14]])[0] == [1, 2, 3]
    assert ask(drafter, REPLY[:14])[0] == REPLY[14:22]


def test_a_salt_sees_only_its_own_replies(drafter):
    assert ask(drafter, PROMPT, "other") == ([], 0)
    store(drafter, PROMPT, REPLY[::-1], salt="other")
    assert ask(drafter, PROMPT, "other")[0] == REPLY[::-1][:8]
    assert ask(drafter, PROMPT)[0] == REPLY[:8]


def test_a_reply_made_on_one_home_is_drafted_on_another():
    first, second = (SuffixDrafter(1 << 14, shares=True) for _ in range(2))
    store(second, [7], REPLY[::-1])  # so that the two rings differ
    store(first, PROMPT, reply := list(range(1000, 3500)), salt="a")
    shared = []
    for _ in range(4):  # A step indexes only a piece of so long a reply.
        first.propose([])
        shared += first.take_replies()
    assert ask(second, PROMPT, "a") == ([], 0)
    (only,) = shared
    second.add_reply(only)
    assert ask(second, PROMPT, "a") == (reply[:8], 32)
    assert ask(second, reply[2000:2040], "a") == (reply[2040:2048], 32)
    assert ask(second, PROMPT, "b") == ([], 0)


def test_a_request_without_drafts_leaves_nothing():
    store(drafter := SuffixDrafter(1024), PROMPT, REPLY, max_drafts=0)
    assert ask(drafter, PROMPT) == ([], 0)


def test_as_the_ring_comes_round_every_draft_is_still_from_a_reply_of_that_salt():
    rng, drafter, texts, hits = random.Random(0), SuffixDrafter(256), {"a": [], "b": []}, 0
    for _ in range(1500):
        salt, text = rng.choice("ab"), rng.choices(range(4), k=rng.randrange(4, 90))
        drafts, length = ask(drafter, text, salt)
        hits += bool(drafts)
        if drafts:
            assert any(bytes(text[-length:] + drafts) in each for each in texts[salt][-30:])
        store(drafter, text[:2], text[2:], salt=salt)
        texts[salt].append(bytes(text))
    assert hits > 500
