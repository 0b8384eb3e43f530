"""The logprobs of a reply's text, without those of its reasoning, its calls and their markers."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from paceline.proto.inference_pb2 import Choice, Logprobs
from paceline.proto.wire_pb2 import Outcome
from paceline.router.api.openai.bodies import ChatBody
from paceline.router.api.openai.replies import ChatDialect, Json
from paceline.router.formats.events import Text
from paceline.router.formats.tokenizer import Tokenizer
from paceline.router.input.text_request import TextRequest
from paceline.router.output.generation import Generation
from paceline.router.output.text_reply import TextReply


class _Placed(NamedTuple):
    entry: Logprobs
    start: int  # how many characters of text had come before its token


class _Rereading(TextReply):
    def is_marker(self, token: int) -> bool:
        """Whether the token, if it comes next, divides or ends the reply."""
        return token in self._stop_ids or self._reader.is_marker(token)


class TextLogprobs:
    """A delta does not say which tokens made which event, so they are read again, one at a time."""

    def __init__(self, chat: ChatBody, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._dialect = tokenizer, ChatDialect(chat, tokenizer)
        self._placed: deque[_Placed] = deque()
        self._read = self._taken = 0  # characters of text

    def start(self, generation: Generation) -> None:
        request = generation.request
        assert isinstance(request, TextRequest)
        self._generation, self._reply = generation, _Rereading(request, self._tokenizer)

    def add(self, entries: Iterable[Logprobs]) -> None:
        for entry in entries:
            is_marker = self._reply.is_marker(entry.token_id)
            self._reply.commit(Outcome(tokens=[entry.token_id]))
            events = self._reply.take().events
            shown = "".join(each.text for each in events if isinstance(each, Text))
            if shown[:1].strip():  # so the blank lines before it were trimmed
                self._drop_held(lambda token: self._tokenizer.bytes_of(token).isspace())
            if not is_marker:
                self._placed.append(_Placed(entry, self._read))
            self._read += len(shown)
            if is_marker or not all(isinstance(each, Text) for each in events):
                self._drop_held(lambda _: True)

    def _drop_held(self, is_no_text: Callable[[int], bool]) -> None:
        """Of the last tokens, which have shown no text yet."""
        held: list[_Placed] = []
        while self._placed and self._placed[-1].start == self._read:
            held.append(self._placed.pop())
        self._placed += (each for each in reversed(held) if not is_no_text(each.entry.token_id))

    def take(self, text: str) -> list[Json]:
        """The entries of the reply's next `text`."""
        self._taken += len(text)
        due = Choice()
        while self._placed and self._placed[0].start < self._taken:
            due.logprobs.append(self._placed.popleft().entry)
        spelled = self._dialect.choice(self._generation, due, 0, first=False)["logprobs"]
        return spelled["content"] if spelled else []
