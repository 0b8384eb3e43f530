"""The router's end of a codec process. The process has no state, so a lost one is replaced."""

import asyncio
import logging
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from typing import Literal

from paceline.proto.control_pb2 import CodecAnswer, CodecJob, Launch
from paceline.proto.system.errors import StartupError
from paceline.proto.system.pipes import HEADER_BYTES, framed
from paceline.router.core.errors import GenerationFailed

logger = logging.getLogger(__name__)

_START_SECONDS = 300
_TRIES = 2
_LOST = (TimeoutError, ConnectionError, asyncio.IncompleteReadError)


class CodecClient:
    def __init__(self, launch: Launch, role: Literal["decode", "encode"]) -> None:
        self.context = 0
        self._command = [*launch.router.codec_command, role, launch.model.folder]
        self._seconds = launch.limits.step_seconds
        self._process: Process | None = None
        self._one_at_a_time = asyncio.Lock()

    async def start(self) -> Process:
        if self._process is None:
            self._process = await asyncio.create_subprocess_exec(
                *self._command, stdin=PIPE, stdout=PIPE
            )
            try:
                greeting = await _read(self._process, _START_SECONDS)
            except _LOST:
                greeting = CodecAnswer(error="its process ended or hung")
            if greeting.error:
                self._discard()
                raise StartupError(f"the codec cannot start: {greeting.error}")
            self.context = greeting.context
        return self._process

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
                # An encoder's first job imports and loads it.
                return await _read(process, _START_SECONDS if job.clip else self._seconds)
            except (*_LOST, StartupError) as error:
                cause = str(error) or type(error).__name__
                logger.warning("replacing the codec's process", extra={"cause": cause})
                self._discard()
        return None

    def _discard(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()
        self._process = None


async def _read(process: Process, seconds: float) -> CodecAnswer:
    assert process.stdout
    async with asyncio.timeout(seconds):
        size = int.from_bytes(await process.stdout.readexactly(HEADER_BYTES))
        return CodecAnswer.FromString(await process.stdout.readexactly(size))
