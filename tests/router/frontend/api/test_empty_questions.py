"""A question that was left out gets an error on every API, and blocks no later turn."""

import pytest

from paceline.router.errors import InvalidRequest
from paceline.router.frontend.apis.anthropic import translation as anthropic
from paceline.router.frontend.apis.anthropic.bodies import MessagesBody
from paceline.router.frontend.apis.responses import translation as responses
from paceline.router.frontend.apis.responses.bodies import ResponsesBody
from paceline.router.frontend.apis.responses.tools import Toolbox
from paceline.router.frontend.apis.shared.bodies import ChatBody
from paceline.router.frontend.apis.shared.translation import chat_of


def from_chat(messages):
    return ChatBody.from_fields({"messages": messages})


def from_messages(messages):
    return anthropic.as_chat(MessagesBody.from_fields({"messages": messages}), can_think=False)


def from_responses(messages):
    body = ResponsesBody.from_fields({"input": messages})
    return responses.as_chat(body, Toolbox(body))


@pytest.mark.parametrize("read", [from_chat, from_messages, from_responses])
@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": []}, {"content": [{}]}])
def test_only_the_last_message_needs_content(read, content):
    absent = {"role": "user", **content}
    with pytest.raises(InvalidRequest, match="the last message has no content"):
        chat_of(read([absent]))
    later = [absent, {"role": "assistant", "content": "What?"}, {"role": "user", "content": ""}]
    assert [each.content for each in chat_of(read(later)).messages] == ["", "What?", ""]
