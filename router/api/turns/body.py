"""A request for one turn. It is recast as a chat's body, so that both give the same tokens."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from paceline.router.api.openai.bodies import (
    Call,
    CalledFunction,
    ChatBody,
    Message,
    Sampling,
    Templating,
)
from paceline.router.api.turns.open_fields import Open
from paceline.router.core.errors import InvalidRequest
from paceline.router.formats import events

# A chat's, and other servers'. Whoever sends one here expects it to shape the reply.
# fmt: off
_OTHER_APIS_FIELDS = frozenset({
    "messages", "input", "prompt", "system", "instructions", "max_tokens", "max_completion_tokens",
    "max_output_tokens", "max_new_tokens", "n_predict", "stop_sequences", "response_format",
    "output_config", "output_format", "text", "format", "guided_json", "guided_regex",
    "guided_choice", "guided_grammar", "ebnf", "functions", "function_call", "parallel_tool_calls",
    "reasoning", "reasoning_effort", "thinking", "enable_thinking", "template_kwargs",
    "chat_template", "logprobs", "top_logprobs", "prompt_logprobs", "return_routed_experts",
    "best_of", "use_beam_search", "length_penalty", "do_sample", "typical_p", "top_a", "mirostat",
    "repeat_penalty", "echo", "modalities", "audio", "web_search_options", "lora_path",
})
# fmt: on


class TurnBody(Open, Sampling, Templating):
    """The fields that every API spells as a chat does."""

    refused = _OTHER_APIS_FIELDS

    n: int = 1

    def as_chat(self, **recast: Any) -> ChatBody:
        """`recast` holds the API's own fields, under a chat's names. None means absent."""
        if self.n != 1:
            raise InvalidRequest("n is not supported; a turn has one reply", "n")
        shared = self.model_fields_set & TurnBody.model_fields.keys()
        return ChatBody(**{name: getattr(self, name) for name in shared} | recast)


def as_messages(parts: Iterable[events.Event | Message]) -> Iterator[Message]:
    """Each run of the assistant's parts makes one message."""
    turn: list[events.Event] = []
    for part in parts:
        if not isinstance(part, Message):
            turn.append(part)
            continue
        if turn:
            yield _assistant_message(turn)
        turn = []
        yield part
    if turn:
        yield _assistant_message(turn)


def tool_result(call_id: str, text: str) -> Message:
    return Message(role="tool", content=text, tool_call_id=call_id)


def _assistant_message(parts: Sequence[events.Event]) -> Message:
    """Undoes a reply's cut into parts, to give what a chat's reply would have held.

    Neighbours of one kind cannot be a reply's, and are joined as a chat's parts are.
    """
    runs = [(kind, "\n".join(part.text for part in run)) for kind, run in groupby(parts, type)]
    return Message(
        role="assistant",
        content="".join(text for kind, text in runs if kind is events.Text),
        reasoning="".join(text for kind, text in runs if kind is events.Reasoning),
        tool_calls=[
            Call(id=part.id, function=CalledFunction(name=part.name, arguments=part.text))
            for part in parts
            if isinstance(part, events.Call)
        ],
    )
