"""One request's sequences, one for each choice, and the responses that their news makes.

Invariant: what the client has not read is bounded. Past the limit the request alone fails.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator

from paceline.proto.control_pb2 import Model
from paceline.proto.inference_pb2 import GenerateResponse, Usage
from paceline.router.core.errors import RequestError, TooMuchUnread
from paceline.router.core.request import Request, token_bytes
from paceline.router.formats.tokenizer import Tokenizer
from paceline.router.output.reply import Reply
from paceline.router.scheduling.sequence import Sequence
from paceline.router.speech.reply import SpeechReply


class Generation:
    def __init__(
        self, request: Request, model: Model, tokenizer: Tokenizer, most_unread: int
    ) -> None:
        self.request = request
        requests = map(request.for_choice, range(request.options.n))
        self.sequences = [
            Sequence(each, SpeechReply(each) if each.codebooks else Reply(each, model, tokenizer))
            for each in requests
        ]
        # The others start once the first has put the prompt in the prefix cache.
        self.held = self.sequences[1:]
        self.news = asyncio.Event()
        self.error: RequestError | None = None
        self.streams = True  # if not, its reader wants to hear of the end alone
        self.owes_audio = bool(request.codebooks)  # which may still fail, after the last row
        self.cut_short = asyncio.Event()
        self._running = len(self.sequences)
        self._unread: dict[Sequence, None] = {}
        self._most_unread, self._unread_bytes = most_unread, 0
        self._started = False

    @property
    def ended(self) -> bool:
        return self.error is not None or not self._running

    @property
    def settled(self) -> bool:
        """Nothing can change how it ends."""
        return self.error is not None or (self.ended and not self.owes_audio)

    def fail(self, error: RequestError) -> None:
        self.error = error
        self.news.set()
        self.cut_short.set()

    def note(self, sequence: Sequence, tokens: int) -> None:
        """The sequence has new tokens, or an error."""
        options = self.request.options
        self._unread[sequence] = None
        top = options.logprobs if options.HasField("logprobs") else None
        self._unread_bytes += tokens * token_bytes(top) * (self.request.codebooks or 1)
        self._running -= sequence.reply.ended
        self.error = self.error or sequence.reply.error
        if self._unread_bytes > self._most_unread:
            self.error = TooMuchUnread(
                f"over {self._most_unread} bytes of the reply were unread (--max-unread-bytes); "
                "stream it, and read as it comes"
            )

    async def pieces(self) -> AsyncIterator[GenerateResponse]:
        """A slow reader gets fewer, larger pieces. The tokens before an error come first."""
        while True:
            await self.news.wait()
            self.news.clear()
            ended, error = self.ended, self.error
            if (response := self._take()).choices:
                yield response
            if error:
                raise error
            if ended:
                return

    async def whole(self) -> GenerateResponse:
        self.streams = False
        while not self.ended:
            self.news.clear()
            await self.news.wait()
        if self.error:
            raise self.error
        return self._take()

    def usage(self) -> Usage:
        accepted = sum((sequence.accepted for sequence in self.sequences), Counter[int]())
        return Usage(
            prompt_tokens=len(self.request.prompt),
            completion_tokens=sum(sequence.reply.length for sequence in self.sequences),
            reasoning_tokens=sum(sequence.reply.reasoning_tokens for sequence in self.sequences),
            cached_tokens=self.sequences[0].cached_tokens or 0,
            draft_tokens=sum(sequence.drafted for sequence in self.sequences),
            accepted_draft_tokens=sum(count * steps for count, steps in accepted.items()),
            steps_by_accepted_drafts=[accepted[i] for i in range(max(accepted, default=-1) + 1)],
        )

    def _take(self) -> GenerateResponse:
        response = GenerateResponse()
        for sequence in sorted(self._unread, key=lambda each: each.request.choice):
            if (choice := sequence.reply.take()).token_ids:
                response.choices.append(choice)
        self._unread.clear()
        self._unread_bytes = 0
        if not self._started:
            self._started = True
            response.seed = self.request.options.seed
            response.prompt_logprobs.extend(self.sequences[0].reply.prompt_logprobs)
        if self.ended and not self.error:
            response.usage.CopyFrom(self.usage())
        return response
