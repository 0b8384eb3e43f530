"""The seam between a family of models and the APIs.

A `ChatFormat` says how a family writes reasoning and tool calls, and `registry.py` lists them. Its
`ReplyReader` sorts a reply into *events*, in the order in which the model wrote them. Every API
frames those events, and knows no family.
"""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import count, groupby
from typing import Any, NamedTuple

from paceline.proto.control_pb2 import Markers
from paceline.proto.wire_pb2 import SamplingParameters, Thinking
from paceline.router.frontend.formats.escaping import PromptEncoder
from paceline.router.frontend.formats.tool_set import ToolSet
from paceline.router.request import Request

Message = dict[str, Any]
AddedTokens = Mapping[str, int]  # ids by spelling


# Nothing changes an event. They are not frozen only because that makes each slower to build.
@dataclass(slots=True)
class Text:
    """More of what the user is meant to read."""

    text: str


@dataclass(slots=True)
class Reasoning:
    """More of the model's thinking."""

    text: str


@dataclass(slots=True)
class Call:
    """More of a tool call's arguments, as JSON. A call's first event has its name and id."""

    text: str
    index: int
    name: str = ""
    id: str = ""


Event = Text | Reasoning | Call


class SpelledOpener(NamedTuple):
    """Text with which a model starts a call, when it leaves out the marker token."""

    text: str
    leading: bool  # only at the start of the answer


class ChatFormat(ABC):
    """Says how one family writes reasoning and tool calls. Nothing else spells its markers.

    Most families subclass `MarkedFormat`, which implements all of this.
    """

    # The ranks get these ids, to enforce a thinking budget or a required call.
    thinking: Markers | None = None
    tool_call: Markers | None = None
    takes_tools = False
    marks_calls = True  # if not, the marker is optional, and a required call needs none
    enders: Sequence[str] = ()  # tokens that end a turn, whether or not the checkpoint lists them
    # Its names in vLLM, for --tool-call-parser and --reasoning-parser.
    call_parsers: tuple[str, ...] = ("hermes", "qwen3_json")
    reasoning_parsers: tuple[str, ...] = (
        *("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "hy_v3", "kimi_k2", "mimo"),
        "minimax_m2",
    )

    @abstractmethod
    def __init__(self, added: AddedTokens, template: str) -> None: ...

    @classmethod
    @abstractmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        """Tells whether a checkpoint with these added tokens and this template is the family's."""

    def template_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """Puts the usual switches under this template's names, and refuses what it cannot do."""
        return given

    def template_messages(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        """Returns the messages as this template must have them, and changes none in place."""
        return messages

    def lead_in(self, prompt: str) -> str:
        """Returns what the model writes before it thinks, for a reply with a grammar or budget.

        The ranks expect none of that, so it joins the prompt.
        """
        return ""

    def fit_rules(
        self,
        parameters: SamplingParameters,
        prompt: Sequence[int],
        tools: ToolSet | None,
        encoder: PromptEncoder,
    ) -> None:
        """Amends a request's rules, in a family whose answer does not simply follow thinking."""
        return

    @abstractmethod
    def calls_as_text(self, calls: list[dict[str, Any]]) -> str:
        """Spells earlier calls' names and arguments, for a template that shows only content."""

    @abstractmethod
    def thinking_after(self, prompt: Sequence[int], special_ids: Set[int]) -> Thinking.ValueType:
        """Tells whether the prompt leaves the thinking block ahead, open or closed."""

    @abstractmethod
    def spelled_openers(self, tools: ToolSet) -> list[SpelledOpener]:
        """Lists texts that start a call with no marker. Each must end where a token does."""

    @abstractmethod
    def call_grammar(self, tools: ToolSet, answer: dict[str, Any] | None) -> str:
        """Writes Lark for the calls that the tools allow.

        Required calls are read from just after a marker that they need. Others are read from the
        marker or a spelled opener on; with the schema of an `answer`, the reply may be that too.
        """

    @abstractmethod
    def reader(self, request: Request, tools: ToolSet | None) -> "ReplyReader":
        """Makes the reader of one request's reply."""


class ReplyReader:
    """Sorts one reply into events as its tokens arrive. This one takes it all for text.

    Invariant: once merged, the events do not depend on how the text was cut or when it was taken.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.left_call_open = False
        self.in_header = False  # its text reaches no client, so it holds no stop string
        self.reasoning_tokens = 0
        self._events: list[Event] = []

    def is_marker(self, token: int) -> bool:
        """Tells whether the token, if it comes next, divides the reply and has no text."""
        return False

    def mark(self, token: int, spelling: str) -> None:
        """A marker has come, and all the text before it has been written."""

    def count(self, token: int) -> None:
        """Another token has come. Its text may be held back."""

    def write(self, text: str) -> None:
        if text:
            self._events.append(Text(text))

    def flush(self, whole: bool) -> None:
        """No more text will come. Unless the reply is `whole`, an open call was cut short."""

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        return list(merged(events)) if len(events) > 1 else events


def merged(events: Iterable[Event]) -> Iterator[Event]:
    """Joins each run of text, of reasoning or of one call into one event."""
    for _, run in groupby(events, lambda each: (type(each), getattr(each, "index", 0))):
        parts = list(run)
        if len(parts) == 1:
            yield parts[0]
        else:
            yield replace(parts[0], text="".join(part.text for part in parts))


class CallPlace(NamedTuple):
    message: int  # its index in the chat
    call: int  # its index in that message


def calls_answered(messages: list[Message]) -> dict[int, CallPlace]:
    """Maps the index of each result to the call that it answers. Ids may be empty, or repeat."""
    answered: dict[int, CallPlace] = {}
    waiting: defaultdict[str, deque[CallPlace]] = defaultdict(deque)
    for at, message in enumerate(messages):
        for index, call in enumerate(message.get("tool_calls", [])):
            same = waiting[call["id"]]
            if same and same[0].message != at:
                same.clear()  # an earlier turn's, which got no result
            same.append(CallPlace(at, index))
        if message["role"] == "tool" and (same := waiting[message.get("tool_call_id", "")]):
            answered[at] = same.popleft()
    return answered


def with_call_ids(messages: list[Message], call_id: Callable[[str, int], str]) -> list[Message]:
    """Each call, and its result, gets an id from its name and its number in the conversation."""
    numbers, renamed = count(), list(messages)
    for at, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            calls = [c | {"id": call_id(c["function"]["name"], next(numbers))} for c in calls]
            renamed[at] = message | {"tool_calls": calls}
    for at, (caller, index) in calls_answered(messages).items():
        renamed[at] = messages[at] | {"tool_call_id": renamed[caller]["tool_calls"][index]["id"]}
    return renamed
