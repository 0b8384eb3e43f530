"""Lets a grammar in once it has compiled on trial, and rank 0 has it ready. No stream waits."""

import asyncio
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict
from contextlib import suppress

import zmq
import zmq.asyncio

from paceline.proto.control_pb2 import Model
from paceline.proto.model.grammars import CACHED_GRAMMARS
from paceline.router.core.errors import InvalidRequest

COMPILE_SECONDS = 2
_START_SECONDS = 120
_LONGEST_LINE = 16 << 20
_TRIVIAL_GRAMMAR = "", 'start: "a"'

Asked = tuple[str, str]  # the request's field, and its grammar


class GrammarGate:
    """Tries one grammar at a time in a process of its own, and remembers those that passed."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._rank: zmq.asyncio.Socket | None = None
        self._trials: Process | None = None
        self._one_at_a_time = asyncio.Lock()
        self._passed: OrderedDict[Asked, str] = OrderedDict()

    def connect(self, address: str) -> None:
        self._rank = zmq.asyncio.Context.instance().socket(zmq.REQ)
        self._rank.connect(address)
        self._passed.clear()

    def disconnect(self) -> None:
        """Until `connect`, a trial suffices: the next rank 0 compiles what it is sent."""
        if self._rank:
            self._rank.close(linger=0)
        self._rank = None

    async def let_in(self, field: str, text: str) -> str:
        """The grammar as rank 0 knows it."""
        if (asked := (field, text)) in self._passed:
            self._passed.move_to_end(asked)
            return self._passed[asked]
        await self._one_at_a_time.acquire()
        # A caller who leaves must not break off an exchange that the next one would read.
        exchange = asyncio.ensure_future(self._check(asked))
        exchange.add_done_callback(lambda _: self._one_at_a_time.release())
        source, error = await asyncio.shield(exchange)
        if error:
            raise InvalidRequest(f"{field} does not compile: {error}", field)
        return source

    async def _check(self, asked: Asked) -> tuple[str, str]:
        if asked in self._passed:
            return self._passed[asked], ""
        source, error = await self._try(asked)
        if not error:
            await self._prepare(source)
            self._passed[asked] = source
            if len(self._passed) > CACHED_GRAMMARS:
                self._passed.popitem(last=False)
        return source, error

    async def _prepare(self, source: str) -> None:
        # Unlike `await`, `wait` does not mind that closing the socket cancels its futures.
        if rank := self._rank:
            await asyncio.wait([asyncio.ensure_future(rank.send(source.encode()))])
            if not rank.closed:
                await asyncio.wait([asyncio.ensure_future(rank.recv())])

    async def _try(self, asked: Asked) -> tuple[str, str]:
        try:
            if self._trials is None or self._trials.returncode is not None:
                command = ["-P", "-m", "paceline.router.input.grammar_trial"]
                command.append(self._model.SerializeToString().hex())
                self._trials = await asyncio.create_subprocess_exec(
                    sys.executable,
                    *command,
                    stdin=PIPE,
                    stdout=PIPE,
                    stderr=DEVNULL,
                    limit=_LONGEST_LINE,
                )
                await self._ask(self._trials, _TRIVIAL_GRAMMAR, _START_SECONDS)
            return await self._ask(self._trials, asked, COMPILE_SECONDS)
        except (TimeoutError, ConnectionError, ValueError) as error:
            if self._trials:
                with suppress(ProcessLookupError):
                    self._trials.kill()
                await self._trials.wait()
            if isinstance(error, TimeoutError):
                return "", f"it took more than {COMPILE_SECONDS} seconds"
            return "", "the compiler crashed, most likely because it is nested too deeply"

    @staticmethod
    async def _ask(trials: Process, asked: Asked, seconds: float) -> tuple[str, str]:
        assert trials.stdin
        assert trials.stdout
        async with asyncio.timeout(seconds):
            trials.stdin.write(f"{json.dumps(asked)}\n".encode())
            await trials.stdin.drain()
            source, error = json.loads(await trials.stdout.readline())
        return source, error
