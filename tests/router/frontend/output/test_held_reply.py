"""A reply that is held until its end is limited before it is computed, and never after."""

import pytest

from paceline.proto.wire_pb2 import Outcome
from paceline.router.errors import InvalidRequest, TooMuchUnread
from paceline.router.frontend.output.generation import fit_held_reply
from tests.router.requests import StagedReply, lone_generation
from tests.support.chats import Chats


@pytest.fixture
def chats(granite_copy):
    return Chats(granite_copy, "json")


@pytest.mark.parametrize("whole", [True, False])
def test_only_a_stream_can_fall_behind(chats, whole):
    reply = StagedReply(chats.request(), chats.tokenizer)
    generation = lone_generation(reply, most_unread=None if whole else 100)
    generation.on_update(reply.stage.commit(Outcome(tokens=[40] * 50)))
    assert isinstance(generation.error, TooMuchUnread) != whole


def test_too_long_a_reply_is_shortened_or_refused_beforehand(chats):
    def most_tokens(whole=True, **options):
        request = chats.request(logprobs=0, **options)
        fit_held_reply(request, 4800, whole=whole, may_lower="max_tokens" not in options)
        return request.options.max_tokens

    assert most_tokens() == most_tokens(max_tokens=100) == 100
    assert most_tokens(max_tokens=101, whole=False) == 101
    for options in {"max_tokens": 101}, {"min_tokens": 101}:
        with pytest.raises(InvalidRequest, match="only 100 tokens of each choice"):
            most_tokens(**options)
