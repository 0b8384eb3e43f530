"""Why a request gets no reply. Each API adapter maps these to its own status codes."""

from collections.abc import Sized


class RequestError(Exception):
    """It ends one request, and no other. `field` names the part of the request at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class InvalidRequest(RequestError):
    """The request can never be served as it stands."""


class Overloaded(RequestError):
    """The waiting queue is full."""


class NotReady(RequestError):
    """The ranks have yet to load for the first time, or the server is draining."""


class Aborted(RequestError):
    """Its client asked for that, and still listens."""


class DeadEnd(RequestError):
    """The request's own rules left no way to go on."""


class TooMuchUnread(RequestError):
    """The client has not read its reply, which has outgrown the limit."""


class GenerationFailed(RequestError):
    """The model gave nothing to pick from, or the ranks kept crashing under the request."""


def check_count(name: str, items: Sized, most: int) -> None:
    if len(items) > most:
        raise InvalidRequest(f"{name} has {len(items)} entries; the limit is {most}", name)
