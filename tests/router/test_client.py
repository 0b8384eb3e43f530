"""A frontend and a core together, over ranks that follow a script."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.proto.inference_pb2 import FINISH_REASON_STOP, GenerateRequest
from paceline.proto.wire_pb2 import Ready, Result
from paceline.router.request import Caller
from tests.router.requests import make_engine

PROMPT = list(range(5, 17))


class ScriptedLane:
    """It stands for a lane and its ranks, and takes each step when it is told to."""

    def __init__(self):
        self.running = asyncio.Event()

    async def wait_for_ranks(self):
        return Ready(ranks=[{"kv_cache_tokens": 512}])

    async def run(self, scheduler, wakeup, settled):
        self.scheduler, self.settled = scheduler, settled
        self.running.set()
        await asyncio.Future()

    def close(self):
        pass

    def step(self, tokens):
        """The only sequence gains these tokens. After its prefill, all but one were drafts."""
        (home,), (sequence,) = self.scheduler.plan().homes, self.scheduler.running
        result = Result()
        result.homes.add().outcomes.add(
            slot=sequence.allocation.slot,
            committed_rows=sum(work.prefill_rows for work in home.work) or len(tokens),
            tokens=tokens,
            drafted=len(tokens) - 1,
        )
        self.settled(result, self.scheduler.settle(result))


@asynccontextmanager
async def scripted(model):
    launch = plan_launches(str(model), Settings(device="cpu", kv_cache_tokens=512))[0]
    (core, engine), lane = make_engine(launch), ScriptedLane()
    running = asyncio.create_task(core.run_ranks(lane, lambda: asyncio.sleep(0)))
    await lane.running.wait()
    yield engine, lane
    running.cancel()


def serve(engine, prompt, **options):
    request = GenerateRequest(token_ids={"ids": prompt}, **options)
    return engine.serve(Caller("id", time.monotonic(), tenant=0), request)


async def metric(engine, name, **labels):
    families = text_string_to_metric_families((await engine.core.render_metrics()).decode())
    samples = (each for family in families for each in family.samples if each.name == name)
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


@pytest.mark.parametrize("max_tokens", [7, 99], ids=["the core ends it later", "it would go on"])
def test_a_stop_string_among_drafts_ends_a_sequence_that_nobody_reads(granite, max_tokens):
    async def check():
        async with scripted(granite) as (engine, lane):
            tokens = [engine.validator.tokenizer.encode(each)[0] for each in "ab,cdef"]
            async with serve(engine, PROMPT, stop=[","], max_tokens=max_tokens) as (generation,):
                lane.step(tokens[:1])
                lane.step(tokens[1:])
                assert (await engine.core.load()).running == 0
                assert await metric(engine, "vllm:request_generation_tokens_sum") == 3
                assert (
                    await metric(engine, "vllm:request_success_total", finished_reason="stop") == 1
                )
                choice = (await generation.whole())[0].flattened()
                assert (choice.text, choice.token_ids) == ("ab", tokens[:3])
                assert choice.finish_reason == FINISH_REASON_STOP
                usage = generation.usage()
                assert (usage.completion_tokens, usage.accepted_draft_tokens) == (3, 1)
            assert await metric(engine, "vllm:request_success_total") == 1

    asyncio.run(check())


def test_drafts_that_hold_no_stop_string_are_cached(granite):
    async def check():
        async with scripted(granite) as (engine, lane):
            tokens = [engine.validator.tokenizer.encode(each)[0] for each in "abcdefg"]
            async with serve(engine, PROMPT, stop=[","]):
                lane.step(tokens[:1])
                lane.step(tokens[1:])
                assert await metric(engine, "vllm:generation_tokens_total") == 7
            assert await metric(engine, "vllm:request_success_total", finished_reason="abort") == 1
            async with serve(engine, PROMPT + tokens) as (again,):
                lane.step([5])
                assert again.usage().cached_tokens == 16

    asyncio.run(check())
