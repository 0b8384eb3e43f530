"""Measures a stream's gaps and the router's memory while every hostile input arrives at once.

python -m benchmarks.bystander [--model MODEL] [--only NAME ...]
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import psutil

from benchmarks.rounds import print_header, print_row
from benchmarks.servers import paceline
from paceline.cluster.client import Client
from paceline.proto.control_pb2 import Serving
from paceline.proto.inference_pb2 import Chat, ChatMessage, GenerateRequest

_PATIENCE_SECONDS = 120
_SETTLING_SECONDS = 5
_SLOW_GRAMMAR = 'start: e\ne: e e | e e e | "a"'

Attempt = Callable[[], str]
"""Sends one input, and says how the server answered."""


def _send(address: str, data: bytes) -> str:
    host, port = address.rsplit(":", 1)
    with socket.create_connection((host, int(port)), _PATIENCE_SECONDS) as connection:
        try:
            connection.sendall(data)
            return connection.recv(12)[9:].decode() or "closed"
        except TimeoutError:
            return "no answer"
        except ConnectionError:
            return "reset"


def _call(address: str, message: bytes) -> str:
    with grpc.insecure_channel(address) as channel:
        generate: Callable[..., object] = channel.unary_unary("/paceline.v1.Inference/Generate")
        try:
            generate(message, _PATIENCE_SECONDS)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def _numbers(count: int, most: int) -> dict[str, Any]:
    number = {"type": "number", "minimum": -1.5, "exclusiveMaximum": most + 0.25}
    fields = {f"n{at}": {**number, "minimum": -at - 0.125} for at in range(count)}
    return {"json": {"type": "object", "properties": fields, "required": list(fields)}}


def hostile_inputs(serving: Serving) -> dict[str, list[Attempt]]:
    """Encodes them all beforehand, so that sending takes little from the server's cores."""
    raw = partial(partial, _send, serving.http_address)

    def post(path: str = "/v1/completions", **fields: Any) -> Attempt:
        body = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        return raw(head.encode() + body)

    def shaped(shape: dict[str, Any], tokens: int = 4) -> Attempt:
        return post(prompt="a", structured_outputs=shape, min_tokens=tokens, max_tokens=tokens)

    # Joined messages merge, so 4,000 of these are one chat.
    chat = GenerateRequest(chat=Chat(messages=[ChatMessage()] * 1000)).SerializeToString()
    return {
        "slow-grammar": [shaped({"grammar": _SLOW_GRAMMAR}, 400)],
        "large-schemas": [shaped(_numbers(800, most)) for most in range(10)],
        "small-schema": [shaped(_numbers(1, 1))],
        "long-prompt": [post(prompt=[5] * min(4000, serving.limits.max_model_len - 16))],
        "huge-header": [raw(b"GET /live HTTP/1.1\r\nX: " + b"a" * 90_000_000 + b"\r\n\r\n")],
        "silent": [raw(b"")] * 100,
        "half-a-header": [raw(b"GET /live HTTP/1.1\r\nHo")] * 100,
        "many-prompts": [post(prompt=["a"] * 300, max_tokens=1)],
        "many-values": [post(prompt="a", metadata=[[]] * 2_700_000)] * 8,
        "many-messages": [partial(_call, serving.grpc_address, chat * 4000)] * 2,
        "emoji": [post(prompt="🦊" * 600_000)] * 16,
        "detokenize": [post("/detokenize", tokens=[300] * 1_300_000)],
    }


class Bystander:
    """Reads one stream after another. The wait for a first token counts as a gap too."""

    def __init__(self, address: str) -> None:
        self._address, self._gaps = address, list[float]()
        self.done = threading.Event()

    def run(self) -> None:
        with Client(self._address) as client:
            while not self.done.is_set():
                last = time.monotonic()
                for _ in client.stream("The dog", max_tokens=200, ignore_eos=True):
                    self._gaps.append((now := time.monotonic()) - last)
                    last = now

    def take_longest_gap(self) -> float:
        """Waits for a token, so that a gap that is still open counts."""
        seen = len(self._gaps)
        while len(self._gaps) == seen and not self.done.is_set():
            time.sleep(0.01)
        gaps, self._gaps = self._gaps, []
        return max(gaps)


@contextmanager
def _tiny_model() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        writer = Path(__file__).parents[1] / "tests/checkpoints.py"
        subprocess.run([sys.executable, writer, "granitemoe", folder], check=True)
        yield folder


def _timed(attempt: Attempt) -> tuple[str, float]:
    started = time.monotonic()
    return attempt(), time.monotonic() - started


def measure(model: str, only: list[str] | None, max_waiting: int) -> None:
    with paceline(model, max_waiting=max_waiting) as server, ThreadPoolExecutor(256) as pool:
        router = psutil.Process(server.supervisor.children[0].process.pid)
        inputs = hostile_inputs(server.serving)
        bystander = Bystander(server.serving.grpc_address)
        streaming = pool.submit(bystander.run)
        streaming.add_done_callback(lambda _: bystander.done.set())
        try:
            time.sleep(_SETTLING_SECONDS)
            quiet, memory = bystander.take_longest_gap(), [router.memory_info().rss]
            sent = {
                name: [pool.submit(_timed, each) for each in inputs[name]]
                for name in only or inputs
            }
            while not all(each.done() for group in sent.values() for each in group):
                time.sleep(0.05)
                memory.append(router.memory_info().rss)
            time.sleep(_SETTLING_SECONDS)
            longest, after = bystander.take_longest_gap(), router.memory_info().rss
        finally:
            bystander.done.set()
            streaming.result()
    print_header("Input", "Answers", "Slowest, s")
    for name, group in sent.items():
        answers, seconds = zip(*(each.result() for each in group), strict=True)
        counted = ", ".join(f"{count} x {answer}" for answer, count in Counter(answers).items())
        print_row(name, counted, f"{max(seconds):.2f}")
    print(f"\nThe bystander's longest gap: {longest:.3f} s ({quiet:.3f} s when alone)")
    before, peak = memory[0] / 1e6, max(memory) / 1e6
    print(f"The router's MB: {before:.0f} before, {peak:.0f} at peak, {after / 1e6:.0f} after")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="inputs, as the table names them")
    parser.add_argument("--max-waiting", type=int, default=128, help="under 300 refuses the list")
    options = parser.parse_args()
    with ExitStack() as stack:
        model = options.model or stack.enter_context(_tiny_model())
        measure(model, options.only, options.max_waiting)


if __name__ == "__main__":
    main()
