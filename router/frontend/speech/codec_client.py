"""The router's end of a codec process. The process has no state, so a lost one is replaced."""

import asyncio
import logging
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

from paceline.common.errors import StartupError
from paceline.common.processes import HEADER_BYTES, framed
from paceline.proto.control_pb2 import CodecAnswer, CodecJob, Launch
from paceline.router.errors import GenerationFailed

logger = logging.getLogger(__name__)

_START_SECONDS = 300
_TRIES = 2
_CHECK_EVERY_SECONDS, _MOST_SILENT_SECONDS = 1, 20
_LONGEST_WAIT_SECONDS, _MOST_BROKEN_SECONDS = 15, 300  # between attempts to start one, and in all
_LOST = (TimeoutError, ConnectionError, asyncio.IncompleteReadError)


class CodecClient:
    def __init__(self, launch: Launch, role: Literal["decode", "encode"]) -> None:
        self.context = 0
        self._command = [*launch.router.codec_command, role, launch.model.folder]
        self._seconds = launch.limits.step_seconds
        self._process: Process | None = None
        self._one_at_a_time = asyncio.Lock()
        self._works, self._last_cause = False, ""
        self._changed = asyncio.Event()

    async def start(self) -> Process:
        if self._process is None:
            self._process = await asyncio.create_subprocess_exec(
                *self._command, stdin=PIPE, stdout=PIPE, start_new_session=True
            )
            try:
                greeting = await _read(self._process, _START_SECONDS)
            except _LOST:
                greeting = CodecAnswer(error="its process ended or hung")
            if greeting.error:
                self._discard()
                raise StartupError(f"the codec cannot start: {greeting.error}")
            self.context = greeting.context
            self._note(works=True)
        return self._process

    async def close(self) -> None:
        if process := self._process:
            self._discard()
            await process.wait()

    async def tend(self, on_change: Callable[[bool], Awaitable[None]]) -> str:
        """Keeps a process running, and tells whether one works. Returns why it gave up."""

        async def tell() -> None:
            while await self._changed.wait():
                self._changed.clear()
                await on_change(self._works)

        async with asyncio.TaskGroup() as tasks:
            telling, worked_at = tasks.create_task(tell()), time.monotonic()
            while (broken := time.monotonic() - worked_at) < _MOST_BROKEN_SECONDS:
                await asyncio.sleep(min(_CHECK_EVERY_SECONDS + broken / 4, _LONGEST_WAIT_SECONDS))
                async with self._one_at_a_time:
                    if await self._exchange(CodecJob()) is not None:
                        worked_at = time.monotonic()
            telling.cancel()
        return f"the codec has been down for {_MOST_BROKEN_SECONDS} s: {self._last_cause}"

    async def ask(self, job: CodecJob) -> CodecAnswer:
        await self._one_at_a_time.acquire()
        # A caller who leaves must not break off an exchange that the next one would read.
        exchange = asyncio.ensure_future(self._exchange(job))
        exchange.add_done_callback(lambda _: self._one_at_a_time.release())
        if (answer := await asyncio.shield(exchange)) is None:
            raise GenerationFailed(f"the codec's process failed {_TRIES} times on this request")
        return answer

    async def _exchange(self, job: CodecJob) -> CodecAnswer | None:
        for _ in range(_TRIES):
            try:
                process = await self.start()
                assert process.stdin
                if process.stdin.is_closing():
                    raise BrokenPipeError
                process.stdin.write(framed(job))
                return await _read(process, self._seconds_for(job))
            except (*_LOST, StartupError) as error:
                cause = self._last_cause = str(error) or type(error).__name__
                logger.warning("replacing the codec's process", extra={"cause": cause})
                self._discard()
        return None

    def _seconds_for(self, job: CodecJob) -> float:
        if job.clip:
            return _START_SECONDS  # an encoder's first job imports and loads it
        return self._seconds if job.codes else min(self._seconds, _MOST_SILENT_SECONDS)

    def _note(self, *, works: bool) -> None:
        self._works = works
        self._changed.set()

    def _discard(self) -> None:
        self._note(works=False)
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()
        self._process = None


async def _read(process: Process, seconds: float) -> CodecAnswer:
    assert process.stdout
    async with asyncio.timeout(seconds):
        size = int.from_bytes(await process.stdout.readexactly(HEADER_BYTES))
        return CodecAnswer.FromString(await process.stdout.readexactly(size))
