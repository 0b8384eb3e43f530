"""What the core tells a frontend, as plain data. `messages.py` spells it for the link."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from paceline.proto.inference_pb2 import Logprobs
from paceline.router.errors import RequestError


class Ending(Enum):
    """Why a sequence has ended."""

    STOP_ID = auto()
    COMPLETE = auto()  # Its last token completes its grammar, or its speech.
    LENGTH = auto()
    MISMATCH = auto()  # The model would not have gone on, or stopped, as the expected tokens do.
    STOP_STRING = auto()  # Only a frontend can see this one.
    ABORT = auto()
    ERROR = auto()


@dataclass(slots=True)
class TokenUpdate:
    """What one step has added to one choice of a request."""

    choice: int
    tokens: Sequence[int]  # A row of speech is packed into one integer.
    ending: Ending | None = None
    logprobs: Sequence[bytes] = ()  # Each is an encoded Logprobs.
    error: RequestError | None = None  # It comes with Ending.ERROR, after the tokens.
    prompt_logprobs: Sequence[Logprobs] = ()  # They all come with the first token.
    routed_experts: bytes = b""  # These rows follow those of the earlier updates.
    drafted: int = 0  # The step verified so many drafts.


class Listener(Protocol):
    """Hears what becomes of one prompt's choices. No method may wait or raise."""

    def on_update(self, update: TokenUpdate) -> None:
        """Takes a choice's new tokens. It may trim them, or abort, before it returns."""

    def on_new_weights(self, fingerprint: str) -> None:
        """Hears that all further tokens are of these weights."""

    def on_abort(self) -> None:
        """Hears that a pause has ended every choice with the tokens that it has."""

    def on_error(self, error: RequestError) -> None:
        """Hears that the core has given up on the request."""


@dataclass(slots=True)
class Times:
    """A sequence's moments on the monotonic clock. Each is 0 until it happens."""

    arrived: float = 0
    queued: float = 0
    admitted: float = 0
    first_token: float = 0
    last_token: float = 0
    paused: float = 0  # This is a total, from the token before each interruption to the next.
    interrupted: bool = False  # A preemption or a restart has come since its last token.

    def note_queued(self, arrived: float, now: float) -> None:
        self.arrived, self.queued = arrived, now

    def note_running(self, now: float) -> None:
        self.admitted = self.admitted or now

    def note_interruption(self) -> None:
        self.interrupted = True

    def note_update(self, tokens: int, now: float) -> None:
        if tokens and not self.first_token:
            self.first_token = now
        if self.interrupted:
            self.paused += self.open_pause(now)
            self.interrupted = False
        self.last_token = now

    def open_pause(self, now: float) -> float:
        """Returns how long an interruption that is not yet over has lasted."""
        return now - (self.last_token or self.admitted) if self.interrupted else 0


@dataclass(frozen=True, slots=True)
class ChoiceStatistics:
    """How one choice has fared so far, for its usage and its line in the log."""

    times: Times
    cached_tokens: int
    drafted: int
    accepted: Mapping[int, int]  # Its steps with drafts are counted by how many they accepted.
    preemptions: int


@dataclass(frozen=True, slots=True)
class Load:
    """How busy the scheduler is, as gateways ask."""

    running: int
    waiting: int
    waiting_tokens: int
    kv_usage: float  # This is the share of all blocks that running sequences hold.
