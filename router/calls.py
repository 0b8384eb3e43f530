"""Makes a frontend's calls to the core, and matches the answers to them."""

import asyncio
from collections.abc import Callable
from itertools import count

from paceline.proto.frontend_pb2 import Answer, Call, Error
from paceline.router import messages
from paceline.router.link import Peer


class Calls:
    """Every call that asks is answered once, by the core or by the loss of the link."""

    def __init__(self, core: Peer[Call]) -> None:
        self.loss: Error | None = None  # Once the core is gone, this is every call's answer.
        self._core, self._numbers = core, count(1)
        self._unanswered: dict[int, Callable[[Answer], None]] = {}

    def tell(self, call: Call) -> None:
        self._core.take(call)

    def ask_then(self, call: Call, then: Callable[[Answer], None]) -> None:
        if self.loss:
            then(Answer(error=self.loss))
            return
        call.number = number = next(self._numbers)
        self._unanswered[number] = then
        self._core.take(call)

    async def ask(self, call: Call) -> Answer:
        """A core in the same process answers at once, so that this takes no turn of the loop."""
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self.ask_then(call, lambda answer: None if future.done() else future.set_result(answer))
        if (answer := await future).HasField("error"):
            raise messages.read_error(answer.error)
        if answer.ask_again:
            call.is_repeated = True
            return await self.ask(call)
        return answer

    def take_answer(self, answer: Answer) -> None:
        self._unanswered.pop(answer.call)(answer)

    def hang_up(self, cause: str, loss: Error) -> None:
        self.loss = loss
        self._core.hang_up(cause)
        unanswered, self._unanswered = self._unanswered, {}
        for then in unanswered.values():
            then(Answer(error=loss))
