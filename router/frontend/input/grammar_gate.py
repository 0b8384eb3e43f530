"""Lets a grammar in once it has compiled on trial, in a process that may be lost to it.

Invariant: only the grammar decides that it is invalid. Time and load give a retryable error.
"""

import asyncio
import json
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from typing import NamedTuple

from cachetools import LRUCache

from paceline.common.grammars import SMALL_GRAMMAR_CHARACTERS
from paceline.proto.control_pb2 import Model
from paceline.router.errors import InvalidRequest, NotReady, Overloaded

REMEMBERED_GRAMMARS = 64
MAX_WAITING_GRAMMARS = 256  # for each process
TRIAL_SECONDS = 10
WAIT_SECONDS = 60
_START_SECONDS = 120
_LONGEST_LINE = 16 << 20
_OWN_FAULTS = (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS)  # out of stack or of memory


class _Grammar(NamedTuple):
    field: str  # of the request
    text: str


_TRIVIAL_GRAMMAR = _Grammar("", 'start: "a"')


class GrammarGate:
    """Tries each new grammar. Small ones have their own process, and never wait for a large one."""

    def __init__(self, model: Model) -> None:
        self._small, self._large = _Trials(model), _Trials(model)
        self._passed: LRUCache[_Grammar, str] = LRUCache(REMEMBERED_GRAMMARS)

    async def let_in(self, field: str, text: str) -> str:
        """Returns the grammar as the ranks must be given it, or refuses it."""
        if (source := self._passed.get(asked := _Grammar(field, text))) is None:
            trials = self._small if len(text) <= SMALL_GRAMMAR_CHARACTERS else self._large
            source = self._passed[asked] = await trials.result_of(asked)
        return source

    async def close(self) -> None:
        await self._small.close()
        await self._large.close()


class _Trials:
    """Queues grammars for one process, which starts when first needed. The shortest goes first."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._process: Process | None = None
        self._waiting: dict[asyncio.Future[str], _Grammar] = {}
        self._worker: asyncio.Task[None] | None = None

    async def result_of(self, asked: _Grammar) -> str:
        if asked not in self._waiting.values() and (
            len(set(self._waiting.values())) >= MAX_WAITING_GRAMMARS
        ):
            raise Overloaded(f"{MAX_WAITING_GRAMMARS} grammars are waiting already; retry later")
        result: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._waiting[result] = asked
        # In a task, since a caller who leaves must not break off an exchange with the process.
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await asyncio.wait_for(result, WAIT_SECONDS)
        except TimeoutError:
            raise NotReady(
                f"{asked.field} waited {WAIT_SECONDS} s to compile; retry later"
            ) from None
        finally:
            self._waiting.pop(result, None)

    async def close(self) -> None:
        if self._worker:
            self._worker.cancel()
        await self._end_process()

    async def _work(self) -> None:
        while self._waiting:
            asked = min(self._waiting.values(), key=lambda each: len(each.text))
            outcome = await self._try(asked)
            for result in [each for each in self._waiting if self._waiting[each] == asked]:
                del self._waiting[result]
                if result.done():
                    continue
                if isinstance(outcome, str):
                    result.set_result(outcome)
                else:
                    result.set_exception(outcome)

    async def _try(self, asked: _Grammar) -> str | InvalidRequest | NotReady:
        field = asked.field
        try:
            if self._process is None or self._process.returncode is not None:
                await self._start()
        except (OSError, ValueError):
            await self._end_process()
            return NotReady("the grammar compiler did not start; retry later")
        try:
            source, error = await self._ask(asked, TRIAL_SECONDS)
        except TimeoutError:
            await self._end_process()
            return NotReady(f"{field} did not compile in {TRIAL_SECONDS} s; retry, or simplify it")
        except (ConnectionError, ValueError):
            if await self._end_process() not in _OWN_FAULTS:
                return NotReady("the grammar compiler was stopped; retry later")
            source, error = "", "it is nested too deeply, or needs too much memory"
        return InvalidRequest(f"{field} does not compile: {error}", field) if error else source

    async def _start(self) -> None:
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "paceline.router.frontend.input.grammar_trial"),
            self._model.SerializeToString().hex(),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            limit=_LONGEST_LINE,
            start_new_session=True,  # A script's Ctrl-C is not meant for it.
        )
        await self._ask(_TRIVIAL_GRAMMAR, _START_SECONDS)

    async def _ask(self, asked: _Grammar, seconds: float) -> tuple[str, str]:
        process = self._process
        assert process
        assert process.stdin
        assert process.stdout
        async with asyncio.timeout(seconds):
            process.stdin.write(f"{json.dumps(asked)}\n".encode())
            await process.stdin.drain()
            if not (line := await process.stdout.readline()):
                await process.wait()  # for the status that says why
            source, error = json.loads(line)
        return source, error

    async def _end_process(self) -> int | None:
        """Kills the process, and returns its exit status."""
        if self._process is None:
            return None
        with suppress(ProcessLookupError):
            self._process.kill()
        return await self._process.wait()
