"""Counts how evenly real routing loads 8 ranks, before and after experts have moved.

The model runs once on one rank. Its routing is then replayed through the planner and the tables
that the ranks use. Plans are made from half of the prompts, and judged on the other half.
"""

from argparse import Namespace
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from benchmarks.held_out import edit_requests
from benchmarks.loads import GRANITE, REPLY_TOKENS, SYSTEM, Loads
from benchmarks.rounds import print_header, print_row
from paceline.cluster.offline.llm import LLM
from paceline.cluster.offline.sampling_params import SamplingParams
from paceline.cluster.planning.model_source import fetch_description
from paceline.worker.balancing.arrangement import TURNS, Arrangement
from paceline.worker.balancing.planner import plan

Choices = NDArray[np.integer]  # [tokens, MoE layers, top-k]

RANKS = 8
_SPARE_PLACES = 0, 8, 16, 32  # over all the ranks; the first is the default
_STREAMS = 64, 512  # in a decode step
_CHUNK_ROWS = 64  # Each rank reads so much of a prompt of its own in a prefill step.
_STEPS = 200


@cache
def recorded_routing(model: str = GRANITE) -> list[Choices]:
    """Returns the experts that were chosen for each of some chats and edits, with its reply."""
    loads = Loads(fetch_description(model))
    edits = [loads.render([SYSTEM, {"role": "user", "content": each}]) for each in edit_requests()]
    prompts = [*loads.chat, *loads.prompts("held_out_chat.jsonl"), *loads.edit, *edits]
    params = SamplingParams(
        temperature=0, max_tokens=REPLY_TOKENS, ignore_eos=True, return_routed_experts=True
    )
    with LLM(model, ranks=1, speculate="off", enable_return_routed_experts=True) as llm:
        results = llm.generate([{"prompt_token_ids": each} for each in prompts], params)
    return [np.asarray(result.outputs[0].routed_experts) for result in results]


def balanced(start: Arrangement, sequences: Sequence[Choices]) -> tuple[list[Arrangement], int]:
    """Returns each layer's planned arrangement, and how many experts had to be sent in all."""
    layers, sent = [], 0
    for choices in np.concatenate(sequences).swapaxes(0, 1):
        current, rows = start, np.bincount(choices.ravel(), minlength=start.experts)
        for better in plan(start, rows, nodes=np.zeros(len(start.held), np.int64)):
            current, sent = better, sent + int(better.arrivals(current).sum())
        layers.append(current)
    return layers, sent


def imbalance(layers: Sequence[Arrangement], steps: Sequence[Choices]) -> float:
    """Returns the busiest rank's rows over the mean. Each layer of each step waits for its own."""
    tables, busiest, total = np.stack([each.table() for each in layers]), 0, 0
    ranks, places = layers[0].held.shape
    numbers = np.arange(len(layers))[:, None]
    for step in steps:
        turns = np.arange(len(step))[:, None, None] % TURNS
        chosen = numbers * ranks + tables[numbers, step, turns] // places
        rows = np.bincount(chosen.ravel(), minlength=len(layers) * ranks).reshape(-1, ranks)
        busiest, total = busiest + rows.max(1).sum(), total + rows.sum()
    return float(busiest * ranks / total)


def _steps(sequences: Sequence[Choices]) -> dict[str, list[Choices]]:
    random = np.random.default_rng(0)
    replies = np.concatenate([each[1 - REPLY_TOKENS :] for each in sequences])
    steps = {
        f"{count} streams": [random.choice(replies, count) for _ in range(_STEPS)]
        for count in _STREAMS
    }
    prompts = [each[: 1 - REPLY_TOKENS][-_CHUNK_ROWS:] for each in sequences]
    steps[f"{RANKS} prompts"] = [
        np.concatenate([prompts[each] for each in random.permutation(len(prompts))[:RANKS]])
        for _ in range(_STEPS)
    ]
    return steps


def balance(options: Namespace, loads: Loads) -> None:
    sequences, experts = recorded_routing(options.model), loads.config.experts
    seen, steps = sequences[::2], _steps(sequences[1::2])
    fixed = [Arrangement.at_start(experts, RANKS, -(-experts // RANKS))] * sequences[0].shape[1]
    before = {name: imbalance(fixed, each) for name, each in steps.items()}
    print_header("Busiest rank over the mean (excess gone)", *steps, "Experts sent")
    print_row("experts never move", *(f"{each:.2f}" for each in before.values()), "0")
    for spare in _SPARE_PLACES:
        start = Arrangement.at_start(experts, RANKS, -(-(experts + spare) // RANKS))
        layers, sent = balanced(start, seen)
        after = {name: imbalance(layers, each) for name, each in steps.items()}
        cells = (f"{after[n]:.2f} ({(before[n] - after[n]) / (before[n] - 1):.0%})" for n in steps)
        print_row(f"{spare} redundant experts", *cells, str(sent))
