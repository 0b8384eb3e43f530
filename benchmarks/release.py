"""Times the loads and a start, in turns with the checkout that --released names."""

import re
import subprocess
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.checkout import COMMAND_LINE, Checkout
from benchmarks.loads import REPLY_TOKENS, Load, Loads
from benchmarks.rounds import compare, print_header, print_row, ratio, speed
from benchmarks.servers import Grpc

_FLAGS = (
    *("--device", "cpu", "--speculate", "off", "--no-prefix-cache", "--kv-cache-tokens", "16384"),
    *("--grpc-port", "0", "--http-port", "0", "--log-level", "error"),
)
_AGENTS_PROMPT = 12_000


@contextmanager
def _serving(checkout: Checkout, options: Namespace, rounding: str) -> Iterator[Grpc]:
    arguments = "serve", options.model, "--threads", str(options.threads), *_FLAGS
    with checkout.python(
        COMMAND_LINE, *arguments, "--quantization", rounding, stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout
            if not (ready := re.match(r"ready: gRPC on (\S+),", process.stdout.readline())):
                raise SystemExit("paceline serve did not start")
            yield Grpc(ready[1])
        finally:
            process.terminate()


def _print_speeds(name: str, now: list[float], before: list[float]) -> None:
    print_row(name, speed(now), speed(before), ratio(now, before))


def _agents_prompt(ours: Grpc, theirs: Grpc, loads: Loads, rounds: int) -> None:
    load = Load("", [loads.text(_AGENTS_PROMPT)], 1, REPLY_TOKENS, "")
    runs = [(ours.run(load), theirs.run(load)) for _ in range(rounds)]
    for name, figure in ("prefill", loads.prefill.figure), ("decode", loads.decode.figure):
        now, before = ([getattr(pair[at], figure) for pair in runs] for at in (0, 1))
        _print_speeds(f"{name}, at {_AGENTS_PROMPT:,} tokens", now, before)


def _start_seconds(checkout: Checkout, options: Namespace) -> float:
    started = time.perf_counter()
    with _serving(checkout, options, "none"):
        return time.perf_counter() - started


def release(options: Namespace, loads: Loads) -> None:
    if not options.released:
        print("\nThe comparison with a release needs --released.")
        return
    own, released = Checkout(), Checkout(options.released)
    for rounding in options.weights:
        with (
            _serving(own, options, rounding) as ours,
            _serving(released, options, rounding) as theirs,
        ):
            print_header(f"--quantization {rounding}", "This checkout", "Released", "Speed-up")
            for load in loads.decode, loads.batch, loads.prefill:
                figures = compare({"ours": ours, "theirs": theirs}, load, options.rounds)
                _print_speeds(load.name, figures["ours"], figures["theirs"])
            if rounding == "none":
                _agents_prompt(ours, theirs, loads, max(options.rounds - 1, 1))
    starts = [
        [_start_seconds(each, options) for each in (own, released)] for _ in range(options.rounds)
    ]
    now, before = zip(*starts, strict=True)
    print_row("seconds until ready, in 16 bits", speed(now), speed(before), ratio(before, now))
