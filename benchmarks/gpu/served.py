"""Times Paceline through its API against three targets, and beside long prompts."""

import asyncio
import time
from contextlib import AsyncExitStack, aclosing
from statistics import median

import torch

from benchmarks.gpu.trial import Trial
from benchmarks.limits import Machine
from benchmarks.pacing import gaps_beside
from benchmarks.rounds import print_header, print_row
from benchmarks.servers import Paceline, paceline
from paceline.cluster.client import AsyncClient

_ROUNDS = 3
_TARGETED_SHAPE, _TARGETS_MS = "qwen3-30b-a3b", (4.0, 13.0, 90.0)  # on an H100
_ROOM_FOR_A_REPLY = 1024


def time_paceline(trial: Trial) -> None:
    machine = _measure_card(trial)
    torch.cuda.empty_cache()
    print(
        f"\n{torch.cuda.get_device_name() if trial.on_gpu else 'The CPU'} copies "
        f"{machine.bytes_per_second / 1e9:.0f} GB/s and multiplies "
        f"{machine.operations_per_second / 1e12:.0f} TFLOP/s.",
        flush=True,
    )
    started = time.perf_counter()
    with paceline(str(trial.shape), **trial.flags) as server:
        limits = server.serving.limits
        print(
            f"{trial.shape.name} started in {time.perf_counter() - started:.0f} s, with KV for "
            f"{limits.kv_blocks * limits.block_rows} tokens."
        )
        _against_targets(trial, server, machine)
        # One loop, as gRPC tells it of the streams that were cancelled some time afterwards.
        with asyncio.Runner() as loop:
            loop.run(_a_prompt_beside_a_stream(trial, server))
            loop.run(_a_long_context_in_a_crowd(trial, server))


def _measure_card(trial: Trial) -> Machine:
    side = 8192 if trial.on_gpu else 128
    square = torch.randn(side, side, device=trial.device).bfloat16()
    data = torch.zeros(32 * side * side, dtype=torch.uint8, device=trial.device)
    copy = torch.empty_like(data)
    return Machine(
        20 * data.nbytes / trial.best_seconds(lambda: [copy.copy_(data) for _ in range(10)], 3),
        20 * side**3 / trial.best_seconds(lambda: [square @ square for _ in range(10)], 3),
    )


def _against_targets(trial: Trial, server: Paceline, machine: Machine) -> None:
    print_header("Paceline, ms", "Measured", "Floor", "Target on an H100")
    loads = trial.one_stream, trial.ten_streams, trial.prefill
    for load, target in zip(loads, _TARGETS_MS, strict=True):
        figure = median(load.read(server.run(load)) for _ in range(_ROUNDS))
        if load is trial.prefill:
            ms, rows = figure, trial.sizes.long
        else:
            ms, rows = 1000 / figure, load.streams
        floor = 1000 * machine.step_seconds(trial.spec, rows, load.streams)
        verdict = f"{target:g}, {'met' if ms <= target else 'missed'}"
        has_target = trial.shape.name == _TARGETED_SHAPE
        print_row(load.name, f"{ms:.2f}", f"{floor:.2f}", verdict if has_target else "none")


async def _a_prompt_beside_a_stream(trial: Trial, server: Paceline) -> None:
    prompts = trial.prompt(trial.sizes.short), trial.prompt(trial.sizes.long)
    usual, beside, seconds = await gaps_beside(server, *prompts, trial.sizes.reply)
    print_header("Beside 1 stream, ms", "Prefill", "Usual gap", "Median gap", "Longest gap")
    figures = seconds, median(usual), median(beside), max(beside)
    print_row(f"a {trial.sizes.long}-token prompt", *(f"{1000 * each:.1f}" for each in figures))


async def _a_long_context_in_a_crowd(trial: Trial, server: Paceline) -> None:
    sizes, limits = trial.sizes, server.serving.limits
    streams = min(sizes.crowd, limits.max_num_seqs)
    print_header(f"Among {streams} streams, ms", "A token")
    for tokens in sizes.short, min(sizes.longest, limits.max_model_len - _ROOM_FOR_A_REPLY):
        seconds = await _seconds_a_token(trial, server, tokens, streams)
        print_row(f"one has a {tokens}-token prompt", f"{1000 * seconds:.2f}")


async def _seconds_a_token(trial: Trial, server: Paceline, tokens: int, streams: int) -> float:
    """Times a stream with a prompt that long, while short ones decode beside it."""
    async with AsyncClient(server.serving.grpc_address) as client, AsyncExitStack() as closing:
        watched, *others = [
            await closing.enter_async_context(
                aclosing(client.stream(trial.prompt(length), ignore_eos=True, temperature=0))
            )
            for length in (tokens, *[trial.sizes.short] * (streams - 1))
        ]
        await anext(watched)
        # The others are read no further, or this client would be what is timed.
        all_decoding = asyncio.gather(*(anext(each) for each in others))
        started, made = 0.0, 0
        async for piece in watched:
            if started:
                made += sum(len(choice.token_ids) for choice in piece.choices)
                if made >= trial.sizes.reply // 4:
                    return (time.perf_counter() - started) / made
            elif all_decoding.done():
                all_decoding.result()
                started = time.perf_counter()
        await all_decoding
    raise RuntimeError("the stream reached the end of its context before it could be timed")
