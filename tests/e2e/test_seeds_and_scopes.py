"""What requests must not share unless they ask to: noise, and each other's replies."""

from datetime import date

import pytest

from tests.checkpoints import CHAT_TEMPLATE
from tests.support.chats import Chats

SAMPLED = {"max_tokens": 12, "ignore_eos": True, "temperature": 2, "return_token_ids": True}


def choices_of(cluster, **fields):
    return cluster.post("/v1/completions", **SAMPLED, **fields).json()["choices"]


def test_each_choice_of_each_prompt_has_a_seed_that_repeats_and_verifies_it(cluster):
    choices = choices_of(cluster, prompt=["The dog"] * 3, n=2)
    assert (
        len({each["seed"] for each in choices}) == len({str(c["token_ids"]) for c in choices}) == 6
    )
    for each in choices:
        claim = {"prompt": "The dog", "seed": each["seed"], "token_ids": each["token_ids"]}
        assert cluster.post("/v1/verify", **SAMPLED, **claim).json()["verified"]
    seeds = [each["seed"] for each in choices[::2]]
    assert choices_of(cluster, prompt=["The dog"] * 3, n=2, prompt_seeds=seeds) == choices


def test_neighbouring_seeds_share_no_reply(cluster):
    one, two = (choices_of(cluster, prompt="The dog", n=8, seed=seed) for seed in (1, 2))
    assert len({str(each["token_ids"]) for each in one + two}) == 16
    # Stored replies count on these two.
    assert [each["seed"] for each in one[:2]] == [1, 8477361271801626]
    stream = cluster.client.stream("The dog", n=8, seed=1, temperature=2, max_tokens=3)
    seeds = [(c.index, c.seed) for piece in stream for c in piece.choices if c.HasField("seed")]
    assert sorted(seeds) == [(each["index"], each["seed"]) for each in one]


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ({}, {}, False),
        ({"cache_salt": "a"}, {}, False),
        ({"cache_salt": "b"}, {"prompt_cache_key": "b"}, False),
        ({"cache_salt": "c"}, {"cache_salt": "c"}, True),
        ({"prompt_cache_key": "d"}, {"prompt_cache_key": "d"}, True),
    ],
)
def test_drafts_come_from_another_reply_only_in_a_named_scope(cluster, first, second, shared):
    # Noise alone picks these tokens, so nothing but the first reply can foresee them.
    options = {"max_tokens": 60, "ignore_eos": True, "temperature": 99, "seed": 7}
    cluster.client.generate("The dog is", **options, **first)
    usage = cluster.client.generate("The dog is", **options, **second).usage
    assert (usage.accepted_draft_tokens > 20) == shared


def test_a_request_knows_the_date_that_its_template_used(granite_copy):
    chats = Chats(granite_copy, "json", '{{ strftime_now("%d %B %Y, %H:%M") }}' + CHAT_TEMPLATE)
    before, request, after = date.today(), chats.request(), date.today()
    assert request.template_date in (before.isoformat(), after.isoformat())
    again = chats.request(template_kwargs={"template_date": request.template_date})
    other = chats.request(template_kwargs={"template_date": "2020-02-29"})
    assert again.prompt == request.prompt != other.prompt
    assert other.template_date == "2020-02-29"
    assert Chats(granite_copy, "json").request().template_date == ""
