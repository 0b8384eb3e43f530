"""Decides which web pages may call the HTTP port.

A browser lets any page send a simple POST, and names that page in `Origin`. A page whose own name
has been pointed at loopback (DNS rebinding) could also read replies, but sends that name as `Host`.
"""

import re
import socket
from collections.abc import Awaitable, Callable, Sequence
from fnmatch import fnmatchcase
from ipaddress import IPv6Address, ip_address

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.common.errors import StartupError
from paceline.proto.control_pb2 import RouterRole
from paceline.router.errors import ForeignHost, ForeignOrigin, RequestError

_HOST = re.compile(r"(?:\[(?P<address>[\da-f:.]+)\]|(?P<name>[\w.*-]+?)\.?)(?::\d*)?")
_DEFAULT_PORT = re.compile(r"(http://.*):80|(https://.*):443")
_EXPOSED = "x-request-id", "retry-after"

Refuse = Callable[[RequestError, Scope, Receive, Send], Awaitable[None]]


class PageGuard:
    """Checks `Origin` and `Host` in front of the whole port, probes and metrics included.

    `Host` is checked only if the port listens on loopback. On other addresses a server has names
    that it cannot know, and proxies on its own machine pass them on over loopback too.
    """

    def __init__(
        self, app: ASGIApp, role: RouterRole, listener: socket.socket, refuse: Refuse
    ) -> None:
        origins = [_without_default_port(each) for each in role.allowed_origins]
        if origins:
            app = CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=_EXPOSED)
        self._app, self._origins, self._refuse = app, origins, refuse
        self._hosts = [_name_in(role.host), *_read_hosts(role.allowed_hosts)]
        self._checks_host = _is_loopback(listener.getsockname()[0])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._refusal(Headers(scope=scope)):
            await self._refuse(refusal, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, headers: Headers) -> RequestError | None:
        for origin in headers.getlist("origin"):
            if "*" not in self._origins and origin.lower() not in self._origins:
                return ForeignOrigin(f"the Origin {origin[:100]!a} is not in --allowed-origins")
        for host in headers.getlist("host"):
            if self._checks_host and not self._answers_to(_name_in(host)):
                return ForeignHost(f"the Host {host[:100]!a} is not in --allowed-hosts")
        return None

    def _answers_to(self, name: str) -> bool:
        # Clients dial the unspecified addresses to reach their own machine.
        is_local = name in ("localhost", "0.0.0.0", "::") or _is_loopback(name)
        return is_local or any(each and fnmatchcase(name, each) for each in self._hosts)


def _read_hosts(hosts: Sequence[str]) -> list[str]:
    for host in hosts:
        if not _name_in(host):
            raise StartupError(
                f"--allowed-hosts {host}: a host is a name such as llm.example.com or "
                "*.example.com, an address, or *"
            )
    return list(map(_name_in, hosts))


def _name_in(host: str) -> str:
    """Returns the name in lower case, with no port, brackets or final dot. A non-host gives ""."""
    found = _HOST.fullmatch(host := host.strip().lower()) or _HOST.fullmatch(f"[{host}]")
    return found["address"] or found["name"] if found else ""


def _is_loopback(name: str) -> bool:
    try:
        address = ip_address(name)
    except ValueError:
        return False
    mapped = address.ipv4_mapped if isinstance(address, IPv6Address) else None
    return (mapped or address).is_loopback


def _without_default_port(origin: str) -> str:
    """Drops the port that browsers leave out of `Origin`."""
    return found[1] or found[2] if (found := _DEFAULT_PORT.fullmatch(origin)) else origin
