"""Sends a batch's lines to the HTTP routes, many at once, and hands on the results in order."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from paceline.cluster.cli.batch.lines import Line, encoded
from paceline.cluster.cli.http_connections import Connections

# Lines may get so many times --max-inflight ahead of one that is slow, and wait in memory.
_LEAD = 8


async def send_all(
    address: str, lines: Iterable[Line], max_inflight: int, write: Callable[[bytes], None]
) -> None:
    places = asyncio.Semaphore(max_inflight)
    unwritten: deque[asyncio.Task[bytes]] = deque()

    async def write_those_ended(*, at_least_one: bool) -> None:
        while unwritten and (at_least_one or unwritten[0].done()):
            write(await unwritten[0])
            unwritten.popleft()
            at_least_one = False

    async with Connections(address, {"content-type": "application/json"}) as connections:
        try:
            for line in lines:
                await places.acquire()
                unwritten.append(task := asyncio.create_task(_result(connections, line)))
                task.add_done_callback(lambda _: places.release())
                await write_those_ended(at_least_one=len(unwritten) >= _LEAD * max_inflight)
            while unwritten:
                await write_those_ended(at_least_one=True)
        finally:
            asyncio.get_running_loop().set_exception_handler(_ignore_late_wakeups)
            for task in unwritten:
                task.cancel()
            await asyncio.gather(*unwritten, return_exceptions=True)


def _ignore_late_wakeups(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """On a Unix socket, anyio may still wake a reader that has just been cancelled."""
    if not isinstance(context.get("exception"), asyncio.InvalidStateError):
        loop.default_exception_handler(context)


async def _result(connections: Connections, line: Line) -> bytes:
    if line.refusal:
        return line.failed(line.refusal.code, str(line.refusal))
    reply = await connections.post_patiently(
        line.url, encoded(line.body), {"x-request-id": line.id}
    )
    if not reply.headers.get("content-type", "").startswith("application/json"):
        return line.failed("invalid_request", f"{line.url} does not give JSON", reply.status_code)
    if reply.is_success:
        return line.answered(reply.status_code, reply.json())
    error = reply.json()["error"]
    return line.failed(error.get("code") or error["type"], error["message"], reply.status_code)
