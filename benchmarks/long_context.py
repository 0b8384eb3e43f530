"""Measures a long prompt's speed and memory, and what the prefix cache saves on a repeat."""

from argparse import Namespace
from contextlib import ExitStack

from benchmarks.loads import PREFILL_TOKENS, REPLY_TOKENS, Load, Loads
from benchmarks.rounds import print_header, print_row, ratio, speed
from benchmarks.servers import Server, llama_cpp, paceline
from paceline.worker.config.caches import CachePlan

_LONG, _PREFIX = 10 * PREFILL_TOKENS, 2000


def _speed_and_memory(options: Namespace, loads: Loads) -> None:
    load = Load("", [loads.text(_LONG)], 1, REPLY_TOKENS, "")
    with ExitStack() as stack:
        ours = stack.enter_context(paceline(options.model, threads=options.threads))
        servers: dict[str, Server] = {"Paceline": ours}
        for flash in ("on", "off") if options.gguf else ():
            flags = "-np", "1", "-c", "8192", "-fa", flash
            peer = llama_cpp(options.llama_server, options.gguf, options.threads, *flags)
            servers[f"llama.cpp, flash attention {flash}"] = stack.enter_context(peer)
        ours.run(loads.prefill)
        before = ours.memory("VmRSS")
        rounds = [[server.run(load) for server in servers.values()] for _ in range(options.rounds)]
        grown = ours.memory("VmRSS") - before
    print_header(f"{_LONG} tokens, tokens a second", "Prefill", "Ratio", "Decode after it", "Ratio")
    for index, name in enumerate(servers):
        cells = []
        for figure in ("prefill_tokens_per_second", "decode_tokens_per_second"):
            first, own = ([getattr(runs[at], figure) for runs in rounds] for at in (0, index))
            cells += [speed(own), ratio(first, own) if index else ""]
        print_row(name, *cells)
    kv = (_LONG + REPLY_TOKENS - PREFILL_TOKENS) * CachePlan(loads.config.caches).token_bytes
    print(f"\nThe rank grew by {grown / 1e6:.0f} MB, for {kv / 1e6:.0f} MB of new KV.")


def _prefix(options: Namespace, loads: Loads) -> None:
    with paceline(options.model, threads=options.threads, prefix_cache=True) as server:
        first, again = (
            server.run(Load("", [loads.text(_PREFIX) + chat], 1, 1, "")).first_token_ms_p50
            for chat in loads.chat[:2]
        )
    print_header("First token, seconds", "New", "Repeated", "Ratio")
    cells = f"{first / 1000:.2f}", f"{again / 1000:.2f}", f"{first / again:.0f}x"
    print_row(f"a prefix of {_PREFIX} tokens, then a question", *cells)


def long_context(options: Namespace, loads: Loads) -> None:
    _speed_and_memory(options, loads)
    _prefix(options, loads)
