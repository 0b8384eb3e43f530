"""The servers under test, each driven through its own API by the one load generator."""

import asyncio
import json
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.loads import Load
from paceline.cluster.cli.bench.load import Progress, Summary, paceline_sender, run_load
from paceline.cluster.client import AsyncClient, Options
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import LogLevel, Settings
from paceline.cluster.supervisor.leader import Supervisor
from paceline.proto.control_pb2 import Serving

_LOAD_TIMEOUT = 300


def memory_field(status: str, field: str) -> int:
    """Bytes, from a process's status file."""
    return 1024 * int(status.split(f"{field}:")[1].split()[0])


class Server(Protocol):
    def run(self, load: Load) -> Summary: ...


@dataclass
class Grpc:
    """Drives any Paceline server through its gRPC port."""

    address: str
    options: Options = field(default_factory=Options)

    def run(self, load: Load) -> Summary:
        async def drive() -> Summary:
            options = Options(max_tokens=load.max_tokens, ignore_eos=load.ignore_eos, temperature=0)
            options.update(self.options)
            async with AsyncClient(self.address) as client:
                await client.server_info()  # This connects before the clock starts.
                return await run_load(paceline_sender(client, options), load.prompts, load.streams)

        return asyncio.run(drive())


@dataclass
class Paceline:
    supervisor: Supervisor
    serving: Serving
    options: Options = field(default_factory=Options)

    def phase_share(self, phase: str) -> float:
        seconds = self.phase_seconds()
        return seconds[phase] / sum(seconds.values())

    def phase_seconds(self) -> dict[str, float]:
        """Rank 0's time in steps so far."""
        text = httpx.get(f"http://{self.serving.http_address}/metrics", trust_env=False).text
        samples = (
            each for family in text_string_to_metric_families(text) for each in family.samples
        )
        return {
            each.labels["phase"]: each.value
            for each in samples
            if each.name == "paceline:step_seconds_total"
        }

    def statuses(self) -> list[str]:
        """The router's status file, then the ranks'."""
        children = self.supervisor.children
        return [Path(f"/proc/{child.process.pid}/status").read_text() for child in children]

    def memory(self, field: str) -> int:
        """Rank 0's."""
        return memory_field(self.statuses()[1], field)

    def run(self, load: Load) -> Summary:
        return Grpc(self.serving.grpc_address, self.options).run(load)


@contextmanager
def paceline(model: str, **flags: Any) -> Iterator[Paceline]:
    flags = {
        "device": "cpu",
        "speculate": "off",
        "prefix_cache": False,
        "kv_cache_tokens": 16384,
        **flags,
    }
    settings = Settings(grpc_port=0, http_port=0, log_level=LogLevel.WARNING, **flags)
    with Supervisor(plan_launches(model, settings), settings) as cluster:
        serving = cluster.wait_until_serving()
        assert serving
        yield Paceline(cluster, serving)


@dataclass
class OpenAi:
    """Streams completions with as little work as it can, as it shares the cores with the server."""

    address: str

    def run(self, load: Load) -> Summary:
        return asyncio.run(run_load(partial(self._send, load), load.prompts, load.streams))

    async def _send(self, load: Load, prompt: list[int]) -> AsyncIterator[Progress]:
        fields = {"max_tokens": load.max_tokens, "ignore_eos": load.ignore_eos, "temperature": 0}
        body = json.dumps({"prompt": prompt, "stream": True, "return_token_ids": True, **fields})
        reader, writer = await asyncio.open_connection(*self.address.rsplit(":", 1))
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        writer.write((head + body).encode())
        while (line := await reader.readuntil()) != b"data: [DONE]\n":
            if line.startswith(b"data: "):
                yield Progress(len(json.loads(line[6:])["choices"][0]["token_ids"]))
        writer.close()


@dataclass
class LlamaCpp:
    url: str

    def run(self, load: Load) -> Summary:
        async def drive() -> Summary:
            async with httpx.AsyncClient(base_url=self.url, timeout=None, trust_env=False) as http:
                await http.get("/health")
                return await run_load(
                    lambda prompt: self._send(http, prompt, load), load.prompts, load.streams
                )

        return asyncio.run(drive())

    @staticmethod
    async def _send(
        http: httpx.AsyncClient, prompt: list[int], load: Load
    ) -> AsyncIterator[Progress]:
        body = {
            "prompt": prompt,
            "n_predict": load.max_tokens,
            "ignore_eos": load.ignore_eos,
            "temperature": 0,
            "stream": True,
        }
        seen = 0
        async with http.stream("POST", "/completion", json=body) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if line.startswith("data: "):
                    event = json.loads(line.removeprefix("data: "))
                    new, seen = event["tokens_predicted"] - seen, event["tokens_predicted"]
                    timings = event.get("timings", {})
                    yield Progress(
                        new,
                        len(prompt) if event["stop"] else 0,
                        timings.get("draft_n", 0),
                        timings.get("draft_n_accepted", 0),
                    )


@contextmanager
def llama_cpp(program: Path, gguf: Path, threads: int, *extra: str) -> Iterator[LlamaCpp]:
    """At the fastest settings that we found, with its prompt caches off like ours."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--load-mode none -t {threads} -np 16 -c 16384 --no-cache-prompt --cache-ram 0"
    flags += f" --host 127.0.0.1 --port {port} --offline --log-disable"
    process = subprocess.Popen([str(program), "-m", str(gguf), *flags.split(), *extra])
    try:
        url, give_up = f"http://127.0.0.1:{port}", time.monotonic() + _LOAD_TIMEOUT
        while not _is_healthy(url):
            if process.poll() is not None or time.monotonic() > give_up:
                raise RuntimeError(f"{program} did not start")
            time.sleep(0.2)
        yield LlamaCpp(url)
    finally:
        process.kill()
        process.wait()


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
