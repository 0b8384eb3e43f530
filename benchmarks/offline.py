"""`LLM.generate` and `run-batch` on many short prompts, in turns with a released checkout.

The model is tiny, so that nearly all of the time is the hosts'. Each run is a process of its own,
as a user's script or command is, and its time includes the start and the exit.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks.checkout import COMMAND_LINE, Checkout
from benchmarks.loads import Loads
from benchmarks.rounds import print_header, print_row, ratio

PROMPTS = 20_000
_CHECKPOINT_WRITER = Path(__file__).parents[1] / "tests/checkpoints.py"
_WORDS = "the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog", "and", "follows", "home"
_WORDS_IN_A_PROMPT = 8
_OPTIONS = {"max_tokens": 16, "ignore_eos": True}
_SCRIPT = """
import json, sys
from paceline import LLM, SamplingParams

model, source, output = sys.argv[1:]
bodies = [json.loads(line)["body"] for line in open(source)]
prompts = [body.pop("prompt") for body in bodies]
params = [SamplingParams(**body) for body in bodies if body.pop("return_token_ids")]
results = LLM(model, device="cpu", threads=1).generate(prompts, params)
json.dump([result.outputs[0].token_ids for result in results], open(output, "w"))
"""

Tokens = list[list[int]]


def _run(checkout: Checkout, code: str, *arguments: Path | str) -> None:
    with checkout.python(code, *arguments, stderr=subprocess.PIPE) as process:
        _, said = process.communicate()
    if process.returncode:
        raise SystemExit(said)


def _generate(checkout: Checkout, model: Path, source: Path, output: Path) -> Tokens:
    _run(checkout, _SCRIPT, model, source, output)
    tokens: Tokens = json.loads(output.read_text())
    return tokens


def _run_batch(checkout: Checkout, model: Path, source: Path, output: Path) -> Tokens:
    flags = "--model", model, "--device", "cpu", "--threads", "1"
    _run(checkout, COMMAND_LINE, "run-batch", "-i", source, "-o", output, *flags)
    results = map(json.loads, output.read_text().splitlines())
    return [result["response"]["body"]["choices"][0]["token_ids"] for result in results]


_WAYS: dict[str, Callable[[Checkout, Path, Path, Path], Tokens]] = {
    "`LLM.generate`": _generate,
    "`run-batch`": _run_batch,
}


def _write_inputs(model: Path, source: Path, prompts: int) -> None:
    subprocess.run([sys.executable, _CHECKPOINT_WRITER, "granitemoe", model], check=True)
    chance = random.Random(0)
    with source.open("w") as file:
        for seed in range(prompts):
            prompt = " ".join(chance.choices(_WORDS, k=_WORDS_IN_A_PROMPT))
            body = {"prompt": prompt, "seed": seed, "return_token_ids": True, **_OPTIONS}
            line = {"custom_id": str(seed), "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=file)


def compare_offline(released: Path | None, prompts: int, rounds: int) -> None:
    checkouts = {"This checkout": Checkout()}
    if released:
        checkouts["Released"] = Checkout(released)
    with tempfile.TemporaryDirectory() as folder:
        model, source, output = (Path(folder, name) for name in ("model", "in", "out"))
        _write_inputs(model, source, prompts)
        speed_up = ["Speed-up"] if released else []
        print_header(f"{prompts:,} prompts", *(f"{name}, s" for name in checkouts), *speed_up)
        expected: Tokens | None = None
        for way, run in _WAYS.items():
            seconds, order = {name: list[float]() for name in checkouts}, list(checkouts)
            for _ in range(rounds):
                for name in order:
                    started = time.perf_counter()
                    tokens = run(checkouts[name], model, source, output)
                    seconds[name].append(time.perf_counter() - started)
                    output.unlink()
                    if len(tokens) != prompts or tokens != (expected := expected or tokens):
                        raise SystemExit(f"{name}: {way} gave other tokens than the first run")
                order.reverse()
            ratios = [ratio(seconds["Released"], seconds["This checkout"])] if released else []
            print_row(way, *(f"{median(each):.1f}" for each in seconds.values()), *ratios)
    print("\nEvery run gave the same tokens.")


def offline(options: Namespace, loads: Loads) -> None:
    compare_offline(options.released, PROMPTS, options.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--released", type=Path, metavar="PATH", help="a built checkout")
    parser.add_argument("--prompts", type=int, default=PROMPTS)
    parser.add_argument("--rounds", type=int, default=3)
    compare_offline(**vars(parser.parse_args()))
