"""`truncation: "auto"` leaves out the oldest turns of a conversation that would overflow."""

from bisect import bisect_left

from paceline.router.api.http_exchange import Exchange
from paceline.router.api.openai.bodies import ChatBody
from paceline.router.api.openai.translation import chat_tokens
from paceline.router.core.errors import TooLarge
from paceline.router.engine.engine import Engine

_INSTRUCTING = "system", "developer"
_USUAL_REPLY_SHARE = 8  # of the context, is freed for a reply that has no limit


async def fitted(chat: ChatBody, engine: Engine, exchange: Exchange) -> ChatBody:
    """Instructions, the last question and the last step after it stay, even if they overflow."""
    context, messages = engine.validator.max_length, chat.messages
    question = max((at for at, each in enumerate(messages) if each.role == "user"), default=-1)
    # A cut never parts a call from its result.
    cuts = [
        at
        for at, each in enumerate(messages)
        if each.role == ("user" if at <= question else "assistant")
    ]

    def since(cut: int) -> ChatBody:
        kept = [
            each
            for at, each in enumerate(messages)
            if at >= cut or at == question or each.role in _INSTRUCTING
        ]
        return chat.model_copy(update={"messages": kept, "clamp_max_tokens": True})

    def fits(cut: int, usual_reply: int) -> bool:
        reply = min(chat.max_tokens or usual_reply, context // 2)
        try:
            return len(chat_tokens(since(cut), engine.validator)) + reply <= context
        except TooLarge:
            return False

    def search() -> ChatBody:
        if not cuts or fits(0, usual_reply=1):
            return since(0)
        room = context // _USUAL_REPLY_SHARE
        return since(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda at: fits(at, room))])

    return await engine.off_loop(search, len(exchange.body))
