"""Takes this frontend's turns at a listening socket that all the frontends share.

Event loops that poll one socket are all woken, and the same one usually wins. Linux wakes threads
that block in `accept` one at a time, the longest waiting first, so connections go round.

Invariant: a frontend waits for its next connection only once its loop has taken the last. So a busy
frontend gets fewer, and a stuck one keeps at most one from the others.
"""

import asyncio
import logging
import socket
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import uvicorn

logger = logging.getLogger(__name__)

# Nothing can interrupt `accept`, so it gives up after this `timeval` and is called again.
_PATIENCE = struct.pack("ll", 0, 100_000)
_RETRY_SECONDS = 1


async def accept_in_turn(listener: socket.socket, server: uvicorn.Server) -> None:
    """Hands connections to `server` until that is told to exit."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _PATIENCE)
    listener.setblocking(True)
    loop, opening = asyncio.get_running_loop(), set[asyncio.Task[None]]()
    with ThreadPoolExecutor(1, "accept") as thread:
        while not server.should_exit:
            try:
                connection, _ = await loop.run_in_executor(thread, listener.accept)
            except (BlockingIOError, ConnectionError):
                continue
            except OSError as error:  # It may have run out of descriptors.
                logger.warning("cannot accept a connection", extra={"cause": error.strerror})
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            # In a task, as a client may be slow with its TLS handshake.
            opening.add(task := loop.create_task(_open(connection, server)))
            task.add_done_callback(opening.remove)


async def _open(connection: socket.socket, server: uvicorn.Server) -> None:
    config, loop = server.config, asyncio.get_running_loop()
    make: Callable[..., asyncio.Protocol] = config.http_protocol_class
    protocol = partial(make, config=config, server_state=server.server_state, app_state={})
    with suppress(OSError):  # The client has left, or its handshake has failed.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        await loop.connect_accepted_socket(protocol, connection, ssl=config.ssl)
