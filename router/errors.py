"""Why a request gets no reply. Each API adapter maps these to its own status codes."""

from collections.abc import Mapping, Sized
from typing import TypeVar

T = TypeVar("T")


class RequestError(Exception):
    """It ends one request, and no other. `field` names the part of the request at fault.

    The log leaves out what its message has in quotation marks or after ": ". Only there may it
    quote a prompt.
    """

    code = "failed"  # HTTP's errors, the log and the metrics all name it so.
    recorded = False  # Whoever saw it first has logged and counted it.

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field

    def note_recorded(self) -> None:
        self.recorded = True

    @classmethod
    def look_up(cls, table: Mapping[type, T]) -> T:
        """Returns the entry of its nearest class."""
        return next(table[kind] for kind in cls.__mro__ if kind in table)


class InvalidRequest(RequestError):
    """The request can never be served as it stands."""

    code = "invalid_request"


class ContextOverflow(InvalidRequest):
    """Agents compact their history when they see this code, or OpenAI's words for it."""

    code = "context_length_exceeded"

    def __init__(
        self, message: str, field: str, *, tokens: int | None = None, most_tokens: int = 0
    ) -> None:
        super().__init__(message, field)
        self.tokens = tokens  # the prompt's, if they were counted and alone are too many
        self.most_tokens = most_tokens


class TooLarge(InvalidRequest):
    code = "too_large"


class HeadersTooLarge(InvalidRequest):
    code = "headers_too_large"


class TooSlow(InvalidRequest):
    """The client has not sent all of its request in time."""

    code = "timeout"


class WrongKey(InvalidRequest):
    code = "invalid_api_key"


class ForeignOrigin(InvalidRequest):
    """A web page sent it, and is not among those that may."""

    code = "origin_not_allowed"


class ForeignHost(InvalidRequest):
    """It reached loopback under a name that the server does not answer to."""

    code = "host_not_allowed"


class UnknownModel(InvalidRequest):
    code = "model_not_found"


class UnknownRoute(InvalidRequest):
    code = "no_such_route"


class Overloaded(RequestError):
    """The waiting queue is full."""

    code = "overloaded"


class NotReady(RequestError):
    """The ranks have yet to load for the first time, or the server is draining."""

    code = "not_ready"


class Aborted(RequestError):
    """Its client asked for that, and still listens."""

    code = "aborted"


class DeadEnd(RequestError):
    """The request's own rules left no way to go on."""

    code = "dead_end"


class TooMuchUnread(RequestError):
    """The client has not read its reply, which has outgrown the limit."""

    code = "too_much_unread"


class GenerationFailed(RequestError):
    """The model gave nothing to sample from, or the ranks kept crashing under the request."""

    code = "generation_failed"


def kind_of(code: str) -> type[RequestError]:
    kinds = [RequestError]
    while (kind := kinds.pop()).code != code:
        kinds += kind.__subclasses__()
    return kind


def check_count(name: str, items: Sized, most: int) -> None:
    if len(items) > most:
        raise InvalidRequest(f"{name} has {len(items)} entries; the limit is {most}", name)
