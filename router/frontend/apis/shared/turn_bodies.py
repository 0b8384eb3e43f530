"""What the requests of Responses and Messages share. Each asks for one turn of the assistant.

They take fields and types that we do not know, since the SDKs add some each month. A field that is
known to change the answer is either read, or refused by name.
"""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, PlainValidator, model_validator

from paceline.router.errors import InvalidRequest
from paceline.router.frontend.apis.shared.bodies import (
    Call,
    CalledFunction,
    ChatBody,
    Message,
    Sampling,
    Strict,
    Templating,
)
from paceline.router.frontend.formats import chat_format

logger = logging.getLogger(__name__)

MOST_LOGGED = 256
_MOST_NAME_CHARACTERS = 64
# They are known, and cannot change an answer, so they are not worth a line of the log.
# fmt: off
_NOTES = frozenset({
    "type", "id", "status", "annotations", "citations", "logprobs", "signature", "phase", "caller",
    "encrypted_content", "is_error", "display", "cache_control", "eager_input_streaming",
    "defer_loading", "metadata", "client_metadata", "store", "user", "service_tier", "speed",
    "safety_identifier", "stream_options", "prompt_cache_retention", "prompt_cache_options",
    "prompt_cache_breakpoint", "inference_geo", "diagnostics", "user_profile_id", "workspace_id",
})
# fmt: on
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


class IgnoredNames:
    """Logs each name once, and never a value. Bodies are read on several threads."""

    def __init__(self) -> None:
        self._logged: set[tuple[str, str]] = set()
        self._lock = threading.Lock()

    def note(self, what: str, name: str) -> None:
        name = name[:_MOST_NAME_CHARACTERS]
        with self._lock:
            if len(self._logged) == MOST_LOGGED or (what, name) in self._logged:
                return
            self._logged.add((what, name))
            logger.warning("ignoring the %s %a, in this request and later ones", what, name)
            if len(self._logged) == MOST_LOGGED:
                logger.warning("%d ignored names are logged, and no more will be", MOST_LOGGED)


ignored = IgnoredNames()


class Open(Strict):
    """Ignores the fields that it does not declare, but for those in `refused`."""

    refused: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_unknown(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        declared = {field.alias or name for name, field in cls.model_fields.items()}
        for name in raw:
            if not (name in declared or name in cls.refused or name in _NOTES or raw[name] is None):
                ignored.note(f"{cls.__name__} field", name)
        return {
            name: value
            for name, value in raw.items()
            if name in declared or (value and name in cls.refused)
        }


class TurnBody(Open, Sampling, Templating):
    """A request for one turn. It is recast as a chat's body, so that both give the same tokens.

    It has the fields that every API spells as a chat does.
    """

    refused = _OTHER_APIS_FIELDS

    n: int = 1

    def as_chat(self, **recast: Any) -> ChatBody:
        """`recast` holds the API's own fields, under a chat's names. None means absent."""
        if self.n != 1:
            raise InvalidRequest("n is not supported; a turn has one reply", "n")
        shared = self.model_fields_set & TurnBody.model_fields.keys()
        return ChatBody(**{name: getattr(self, name) for name in shared} | recast)


class Other(BaseModel):
    """A block or an item of a type that has no class. Its fields may hold anything."""

    model_config = ConfigDict(extra="allow")

    type: str

    @property
    def fields(self) -> dict[str, Any]:
        return {name: each for name, each in (self.model_extra or {}).items() if each is not None}


def by_type(classes: Mapping[str, type[BaseModel]], usual: str) -> PlainValidator:
    """Reads an object as the class of its `type`, or of the `usual` one if it names none."""

    def read(raw: Any) -> BaseModel:
        kind = (raw.get("type") if isinstance(raw, dict) else None) or usual
        return classes.get(str(kind), Other).model_validate(raw)

    return PlainValidator(read)


def as_messages(parts: Iterable[chat_format.Event | Message]) -> Iterator[Message]:
    """Each run of the assistant's parts makes one message."""
    turn: list[chat_format.Event] = []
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


def _assistant_message(parts: Sequence[chat_format.Event]) -> Message:
    """Undoes a reply's cut into parts, to give what a chat's reply would have held.

    Neighbours of one kind cannot be a reply's, and are joined as a chat's parts are.
    """
    runs = [(kind, "\n".join(part.text for part in run)) for kind, run in groupby(parts, type)]
    return Message(
        role="assistant",
        content="".join(text for kind, text in runs if kind is chat_format.Text),
        reasoning="".join(text for kind, text in runs if kind is chat_format.Reasoning),
        tool_calls=[
            Call(id=part.id, function=CalledFunction(name=part.name, arguments=part.text))
            for part in parts
            if isinstance(part, chat_format.Call)
        ],
    )
