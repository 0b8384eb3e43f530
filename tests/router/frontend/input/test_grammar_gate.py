import asyncio
import os
import signal
from contextlib import asynccontextmanager, suppress

import pytest

from paceline.cluster.planning.model_source import describe_model
from paceline.common.grammars import SMALL_GRAMMAR_CHARACTERS
from paceline.router.errors import InvalidRequest, NotReady, Overloaded
from paceline.router.frontend.input import grammar_gate
from tests.checkpoints import VOCAB_SIZE


def grammar(number, padding=0):
    return f'start: "{number}"{" " * padding}'


def large(number):
    return grammar(number, SMALL_GRAMMAR_CHARACTERS)


def freeze(process):
    """Until all its threads have stopped, it could still answer."""
    os.kill(process.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)


@asynccontextmanager
async def gate_for(folder, monkeypatch):
    """A gate, and a list of the processes that it has started."""
    started, start = [], asyncio.create_subprocess_exec

    async def watched(*command, **options):
        started.append(await start(*command, **options))
        return started[-1]

    monkeypatch.setattr(asyncio, "create_subprocess_exec", watched)
    try:
        yield grammar_gate.GrammarGate(describe_model("", folder, VOCAB_SIZE)), started
    finally:
        for process in started:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def test_a_stalled_or_killed_compiler_gives_a_retryable_error(granite, monkeypatch):
    async def run():
        async with gate_for(granite, monkeypatch) as (gate, started):
            await gate.let_in("regex", grammar(0))
            freeze(stalled := started[-1])
            with monkeypatch.context() as patch:
                patch.setattr(grammar_gate, "TRIAL_SECONDS", 0.01)
                with pytest.raises(NotReady, match="regex did not compile in"):
                    await gate.let_in("regex", grammar(1))
            assert stalled.returncode == -signal.SIGKILL
            assert await gate.let_in("regex", grammar(1)) == grammar(1)

            os.kill(started[-1].pid, signal.SIGKILL)
            with pytest.raises(NotReady, match="was stopped"):
                await gate.let_in("regex", grammar(2))

    asyncio.run(run())


def test_a_small_grammar_passes_a_full_queue_of_large_ones(granite, monkeypatch):
    monkeypatch.setattr(grammar_gate, "MAX_WAITING_GRAMMARS", 10)
    for limit in ("TRIAL_SECONDS", "WAIT_SECONDS"):  # the large ones wait for the test
        monkeypatch.setattr(grammar_gate, limit, 600)

    async def run():
        async with gate_for(granite, monkeypatch) as (gate, started):
            await gate.let_in("regex", large(-1))
            freeze(started[0])
            queued = [asyncio.create_task(gate.let_in("regex", large(n % 10))) for n in range(12)]
            assert await gate.let_in("regex", grammar(0)) == grammar(0)
            with pytest.raises(InvalidRequest, match=r"regex does not compile: .*absent"):
                await gate.let_in("regex", "start: absent")
            with pytest.raises(Overloaded, match="10 grammars are waiting"):
                await gate.let_in("regex", large(10))
            queued.pop(0).cancel()
            os.kill(started[0].pid, signal.SIGCONT)
            assert await asyncio.gather(*queued) == [large(n % 10) for n in range(1, 12)]

    asyncio.run(run())
