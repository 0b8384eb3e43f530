"""Measures how often a draft model is right, and how much time that saves."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import torch
import transformers

from benchmarks.loads import Loads
from benchmarks.rounds import compare, print_header, print_row, ratio, speed
from benchmarks.servers import Paceline, paceline
from paceline.cluster.client import Client
from paceline.cluster.planning.model_source import fetch_description
from paceline.kernels.cpu.backend import CpuBackend
from paceline.kernels.interface.backend import Sampling
from paceline.kernels.interface.noise import noise_key

TARGET, DRAFTER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
_COMMITS = {
    TARGET: "a10cc1512eabd3dde888204e902eca88bddb4951",
    DRAFTER: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
}
_TEMPERATURE = 0.8


def draft_model(options: Namespace, loads: Loads) -> None:
    chat = Loads(fetch_description(TARGET, _COMMITS[TARGET])).speculation[1]
    alone = {"threads": options.threads, "revision": _COMMITS[TARGET]}
    drafted = {
        **alone,
        "speculate": "draft",
        "draft_model": DRAFTER,
        "draft_revision": _COMMITS[DRAFTER],
    }
    with paceline(TARGET, **alone) as off, paceline(TARGET, **drafted) as on:
        figures = compare({"off": off, "on": on}, chat, options.rounds)
    print_header("Tokens a second", "Off", "Draft model", "Gain")
    print_row(chat.name, *map(speed, figures.values()), ratio(figures["on"], figures["off"]))
    with paceline(TARGET, max_drafts=1, adaptive_drafts=False, **drafted) as always:
        greedy = always.run(replace(chat, streams=len(chat.prompts)))
        keyed, rejection = _agreement(always, chat.prompts, chat.max_tokens)
    print_header("First drafts accepted", "Paceline", "Rejection sampling")
    print_row("greedy", f"{greedy.accepted_draft_tokens / greedy.draft_tokens:.1%}", "")
    print_row(f"temperature {_TEMPERATURE}", f"{keyed:.1%}", f"{rejection:.1%}")


@torch.no_grad()
def _agreement(server: Paceline, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
    """Returns the acceptance rates of drafts that share our noise, and of rejection sampling.

    The second is the sum of min(p, q). Both are means over every row of our replies.
    """
    load: Any = transformers.AutoModelForCausalLM.from_pretrained
    models = [load(name, revision=at, dtype=torch.float32) for name, at in _COMMITS.items()]
    hits, overlaps = [], []
    for seed, prompt in enumerate(prompts):
        with Client(server.serving.grpc_address) as client:
            reply = client.generate(
                prompt, temperature=_TEMPERATURE, seed=seed, max_tokens=tokens, max_drafts=0
            )
        ids = torch.tensor([*prompt, *reply.choices[0].token_ids])
        target, drafter = (model(ids[None]).logits[0, len(prompt) - 1 : -1] for model in models)
        keys = torch.tensor([noise_key(seed, at) for at in range(len(prompt), len(ids))])
        parameters = torch.tensor([[_TEMPERATURE, 1, 0]] * len(keys))
        drafts = CpuBackend(1).sample(
            drafter, Sampling(parameters, torch.zeros_like(keys).int(), keys)
        )
        hits.append(drafts == ids[len(prompt) :])
        p, q = ((logits / _TEMPERATURE).softmax(1) for logits in (target, drafter))
        overlaps.append(p.minimum(q).sum(1))
    return float(torch.cat(hits).float().mean()), float(torch.cat(overlaps).mean())
