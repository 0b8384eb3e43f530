"""Counts the replies that load changes, and measures what verifying one costs and catches."""

import subprocess
import sys
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

from benchmarks.checkout import COMMAND_LINE
from benchmarks.loads import WORKLOADS, Loads
from benchmarks.rounds import print_header, print_row, ratio
from benchmarks.servers import llama_cpp, paceline
from paceline.cluster.client import Client

_LONG, _LENGTHS = 256, (4, 16, 64, 256)
_SAMPLED: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95}
_KINDS: dict[str, dict[str, Any]] = {
    "sampled": _SAMPLED,
    "with a grammar and a penalty": {**_SAMPLED, "regex": "[ -~]*", "frequency_penalty": 0.2},
}


def exactness(options: Namespace, loads: Loads) -> None:
    def count(name: str, url: str) -> None:
        print(f"\n{name}:", flush=True)
        command = [sys.executable, "-c", COMMAND_LINE]
        flags = "--exactness", "--url", url, "--workload", str(WORKLOADS / "chat.jsonl")
        subprocess.run([*command, "bench", *flags], check=True)

    with paceline(options.model, speculate="auto", prefix_cache=True) as ours:
        count("Paceline, with speculation and caches", f"http://{ours.serving.http_address}")
    if options.gguf:
        with llama_cpp(options.llama_server, options.gguf, options.threads) as peer:
            count("llama.cpp, with neither", peer.url)


def verification(options: Namespace, loads: Loads) -> None:
    with paceline(options.model, quantization="int8") as server:
        replies = {each: _replies(server.serving.grpc_address, loads, each) for each in (0, 0.8)}
    with paceline(options.model) as server, Client(server.serving.grpc_address) as client:
        print_header(f"{_LONG} tokens, seconds", "Generating", "Verifying", "Ratio")
        for name, fields in _KINDS.items():
            times = [_time(client, prompt, fields) for prompt in loads.chat[: options.rounds]]
            making, checking = zip(*times, strict=True)
            print_row(
                name,
                *(f"{median(each):.2f}" for each in (making, checking)),
                ratio(making, checking),
            )
        print_header(f"Of {len(loads.chat)} int8 replies, caught within", *map(str, _LENGTHS))
        for temperature, claims in replies.items():
            found = [
                client.verify(prompt, tokens, **_fields(seed, temperature=temperature))
                for seed, (prompt, tokens) in enumerate(zip(loads.chat, claims, strict=True))
            ]
            places = [each.first_mismatch for each in found if not each.verified]
            counts = (sum(place < length for place in places) for length in _LENGTHS)
            print_row(f"temperature {temperature}", *map(str, counts))


def _fields(seed: int, **fields: Any) -> dict[str, Any]:
    return {"seed": seed, "max_tokens": _LONG, "min_tokens": _LONG, **fields}


def _replies(address: str, loads: Loads, temperature: float) -> list[list[int]]:
    def reply(seed: int, prompt: list[int]) -> list[int]:
        made = client.generate(prompt, **_fields(seed, temperature=temperature))
        return list(made.choices[0].token_ids)

    with Client(address) as client, ThreadPoolExecutor(len(loads.chat)) as pool:
        return list(pool.map(reply, range(len(loads.chat)), loads.chat))


def _time(client: Client, prompt: list[int], fields: dict[str, Any]) -> tuple[float, float]:
    started = time.perf_counter()
    tokens = client.generate(prompt, **_fields(0, **fields)).choices[0].token_ids
    made = time.perf_counter()
    assert client.verify(prompt, tokens, **_fields(0, **fields)).verified
    return made - started, time.perf_counter() - made
