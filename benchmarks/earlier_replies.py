"""Measures what drafts from earlier replies gain. Each round has a new salt, so has none yet."""

import json
from argparse import Namespace
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.loads import REPLY_TOKENS, WORKLOADS, Load, Loads
from benchmarks.rounds import compare, print_header, print_row, ratio, speed
from benchmarks.servers import Paceline, paceline
from paceline.cluster.client import Client, Options

_FLAGS: dict[str, dict[str, object]] = {
    "off": {},
    "n-grams": {"speculate": "ngram"},
    "suffixes": {"speculate": "ngram", "suffix_cache": True},
}


def earlier_replies(options: Namespace, loads: Loads) -> None:
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(paceline(options.model, threads=options.threads, **flags))
            for name, flags in _FLAGS.items()
        }
        chat = loads.prompts("held_out_chat.jsonl")[:3]
        retry = Load("a retry", chat, 1, REPLY_TOKENS, loads.decode.figure, ignore_eos=False)
        resampled = replace(retry, name="a retry with another seed")
        turns = replace(retry, name="an agent's turns", prompts=_turns(servers["n-grams"], loads))
        print_header(
            "Tokens a second", "Off", "N-grams", "With replies", "Over off", "Over n-grams"
        )
        for load, temperature, seen in (retry, 0, True), (resampled, 0.8, True), (turns, 0, False):
            figures = defaultdict[str, list[float]](list)
            for number in range(options.rounds):
                sending = Options(cache_salt=f"{load.name} {number}", temperature=temperature)
                if seen:
                    replace(servers["suffixes"], options=sending | Options(seed=0)).run(load)
                again = {
                    n: replace(s, options=sending | Options(seed=1)) for n, s in servers.items()
                }
                for name, figure in compare(again, load, 1).items():
                    figures[name] += figure
            off, ngrams, suffixes = figures.values()
            gains = ratio(suffixes, off), ratio(suffixes, ngrams)
            print_row(load.name, *map(speed, figures.values()), *gains)


def _turns(server: Paceline, loads: Loads) -> list[list[int]]:
    """Returns the prompts of an agent's episodes, which hold the model's own earlier replies."""
    script, prompts = json.loads((WORKLOADS / "agent.json").read_text()), []
    with Client(server.serving.grpc_address) as client:
        for episode in script["episodes"]:
            chat = [{"role": "system", "content": script["system"]}]
            for observation in episode:
                chat.append({"role": "user", "content": observation})
                prompts.append(loads.render(chat))
                reply = client.generate(prompts[-1], max_tokens=REPLY_TOKENS, temperature=0)
                chat.append({"role": "assistant", "content": reply.choices[0].text})
    return prompts
