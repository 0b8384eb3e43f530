"""Measures a stream's longest gap beside each of the heaviest legal requests in turn.

python -m benchmarks.heavy_requests [--model MODEL] [--only NAME ...]
"""

import argparse
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import httpx

from benchmarks.loads import GRANITE
from benchmarks.rounds import print_header, print_row
from benchmarks.servers import paceline
from paceline.cluster.client import Client

_PATIENCE_SECONDS = 600
_STORY = "Once upon a time, in a village by the sea, there lived"

Body = dict[str, Any]


def _tools(count: int) -> list[Body]:
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    functions = ({"name": f"f{at}", "parameters": schema, "strict": True} for at in range(count))
    return [{"type": "function", "function": each} for each in functions]


def _requests() -> dict[str, Body]:
    choices = {"prompt": _STORY, "n": 63, "max_tokens": 16, "ignore_eos": True, "top_p": 0.9}
    processed = {"logprobs_mode": "processed_logprobs"}
    ids = list(range(1000, 3000))
    return {
        "choices": choices | {"logprobs": 1},
        "processed": choices | processed | {"logprobs": 1},
        "flat": choices | processed | {"n": 128, "logprobs": 20, "temperature": 9, "top_p": 0.999},
        "drafts": choices | {"prompt": "a b c d e f g h " * 6, "temperature": 0, "max_tokens": 48},
        "long-choices": choices | {"prompt": ids, "repetition_penalty": 1.1},
        "prompts": {"prompt": [ids[at : at + 400] for at in range(4)], "max_tokens": 1},
        "scores": processed | {"prompt": ids[:600], "prompt_logprobs": 20, "top_p": 0.9},
        "tools": {
            "messages": [{"role": "user", "content": "Weather in Oslo?"}],
            "tools": _tools(24),
            "tool_choice": "required",
            "n": 63,
            "max_tokens": 16,
        },
    }


def _gaps_beside(client: Client, url: str, name: str, body: Body) -> tuple[list[float], float]:
    """Sends the request at a stream's first token. Returns the gaps, and the request's seconds."""
    times, flowing, done = list[float](), threading.Event(), threading.Event()

    def read() -> None:
        for _ in client.stream("The dog", ignore_eos=True, max_drafts=0):
            times.append(time.monotonic())
            flowing.set()
            if done.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        reading.add_done_callback(lambda _: flowing.set())
        flowing.wait()
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        try:
            fields = body | {"cache_salt": name}
            response = httpx.post(
                url + path, json=fields, timeout=_PATIENCE_SECONDS, trust_env=False
            ).raise_for_status()
        finally:
            done.set()
        reading.result()
    return [later - first for first, later in pairwise(times)], response.elapsed.total_seconds()


def main() -> None:
    parser, requests = argparse.ArgumentParser(description=__doc__), _requests()
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--only", nargs="+", choices=requests, default=requests)
    options = parser.parse_args()
    serving = paceline(options.model, speculate="auto", prefix_cache=True)
    with serving as server, Client(server.serving.grpc_address) as client:
        url = f"http://{server.serving.http_address}"
        print_header("Request", "It took, s", "The stream's longest gap, s")
        for name in options.only:
            gaps, seconds = _gaps_beside(client, url, name, requests[name])
            print_row(name, f"{seconds:.1f}", f"{max(gaps):.2f}")


if __name__ == "__main__":
    main()
