"""One request's sequences, one for each choice, and the news that its client has yet to read.

Invariant: what a stream's client has not read is bounded. Past the limit the request alone fails.

The limit on what is held until a request ends: an unstreamed reply, and routed experts.

Invariant: it is applied before the first token, so no reply is computed and then dropped.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable

from paceline.proto.inference_pb2 import Usage
from paceline.proto.routed_experts import row_bytes
from paceline.router.core.scheduling.sequence import Sequence
from paceline.router.errors import InvalidRequest, NotReady, RequestError, TooMuchUnread
from paceline.router.frontend.input.text_request import TextRequest
from paceline.router.frontend.output.reply import Delta, Reply
from paceline.router.request import token_bytes


class Generation:
    """What an API holds while a request runs: it reads `pieces`, or waits for the `whole`."""

    def __init__(self, replies: Iterable[Reply], most_unread: int, *, whole: bool = False) -> None:
        self.replies = list(replies)  # like `sequences`, in order of choice
        self.sequences = [Sequence(reply.request, reply) for reply in self.replies]
        self.request = self.replies[0].request
        self.answered_together = self.replies  # and so under one fingerprint
        # The others start once the first has put the prompt in the prefix cache.
        self.held = self.sequences[1:]
        self.fingerprint = ""  # of the weights that made its first token, or are to
        self._reloaded = ""  # of the latest weights, if they came after that token
        self._latest_of: dict[int, str] = {}  # by choice, once it has reported a change
        self.news = asyncio.Event()
        self.error: RequestError | None = None
        self.streams = not whole  # if not, its reader wants to hear of the end alone
        self.owes_audio = self.replies[0].needs_audio  # which may still fail
        self.cut_short = asyncio.Event()
        self._running = len(self.sequences)
        self._unread: set[int] = set()
        self._most_unread, self._unread_bytes = most_unread, 0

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

    def abort(self) -> None:
        """Ends every choice with the tokens that it has."""
        if self.request.parameters.expected_tokens:  # half a check is no verdict
            self.fail(NotReady("a pause aborted the verification"))
            return
        for choice, reply in enumerate(self.replies):
            if not reply.ended:
                reply.abort()
                self.note(choice, 0)
        self.news.set()

    def change_weights(self, fingerprint: str) -> None:
        """All further tokens are of these weights. None of its sequences may be running."""
        if fingerprint == (self._reloaded or self.fingerprint):
            return
        if any(reply.length for reply in self.answered_together):
            self._reloaded = fingerprint
        else:
            self.fingerprint = fingerprint
        for sequence, reply in zip(self.sequences, self.replies, strict=True):
            if not reply.length:
                sequence.forget_scores()
                reply.prompt_logprobs.clear()

    def note(self, choice: int, tokens: int) -> None:
        """The choice has new tokens, or an error."""
        reply = self.replies[choice]
        if tokens and self._reloaded not in ("", self._latest_of.get(choice, self.fingerprint)):
            self._latest_of[choice] = self._reloaded
            reply.note_weight_change(reply.length - tokens, self._reloaded)
        self._unread.add(choice)
        self._unread_bytes += tokens * reply.token_bytes
        self._running -= reply.ended
        self.error = self.error or reply.error
        if self.streams and self._unread_bytes > self._most_unread:
            self.error = TooMuchUnread(
                f"over {self._most_unread} bytes of the stream were unread (--max-unread-bytes); "
                "read it as it comes"
            )

    async def pieces(self) -> AsyncIterator[list[Delta]]:
        """A slow reader gets fewer, larger pieces. The tokens before an error come first."""
        while True:
            await self.news.wait()
            self.news.clear()
            ended, error = self.ended, self.error
            if deltas := self._take():
                yield deltas
            if error:
                raise error
            if ended:
                return

    async def whole(self) -> list[Delta]:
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
            completion_tokens=sum(reply.length for reply in self.replies),
            reasoning_tokens=sum(reply.reasoning_tokens for reply in self.replies),
            cached_tokens=self.sequences[0].cached_tokens or 0,
            draft_tokens=sum(sequence.drafted for sequence in self.sequences),
            accepted_draft_tokens=sum(count * steps for count, steps in accepted.items()),
            steps_by_accepted_drafts=[accepted[i] for i in range(max(accepted, default=-1) + 1)],
        )

    def _take(self) -> list[Delta]:
        deltas = [self.replies[choice].take() for choice in sorted(self._unread)]
        self._unread.clear()
        self._unread_bytes = 0
        return [delta for delta in deltas if delta.tokens.token_ids or delta.tokens.finish_reason]


MAX_HELD_REPLY_BYTES = 256 << 20


def fit_held_reply(request: TextRequest, most_bytes: int, *, whole: bool, may_lower: bool) -> None:
    """`most_bytes` is for each choice. A `max_tokens` that the client left open is lowered."""
    options = request.options
    each = row_bytes(request.routed_experts) if request.routed_experts else 0
    if whole:
        each += token_bytes(options.logprobs if options.HasField("logprobs") else None)
    if options.max_tokens * each <= most_bytes:
        return
    most = most_bytes // each
    if not may_lower or most < options.min_tokens:
        advice = "lower it or n" if request.routed_experts else "lower it or n, or stream the reply"
        raise InvalidRequest(
            f"max_tokens is {options.max_tokens}, but only {most} tokens of each choice can be "
            f"held until the reply ends; {advice}",
            "max_tokens",
        )
    options.max_tokens = most
