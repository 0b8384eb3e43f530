"""Defines the loads. Prompts are token ids, so that every server gets exactly the same ones."""

from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path
from typing import cast

from paceline.cluster.cli.bench.load import Summary, read_workload
from paceline.router.frontend.formats.template import ChatTemplate
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.worker.config.families.registry import read_config

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORKLOADS = Path(__file__).parent / "workloads"
SHAPES = Path(__file__).parent / "shapes"
# Granite's default system message is longer, and holds the date.
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
PREFILL_TOKENS = 512
REPLY_TOKENS = 64


@dataclass(frozen=True)
class Load:
    name: str
    prompts: list[list[int]]
    streams: int
    max_tokens: int
    figure: str  # a field of Summary
    ignore_eos: bool = True

    def read(self, summary: Summary) -> float:
        return float(getattr(summary, self.figure))


class Loads:
    def __init__(self, folder: Path) -> None:
        self.config = read_config(folder)
        self._tokenizer, self._template = Tokenizer(folder), ChatTemplate(folder)
        self.chat, self.edit = self.prompts("chat.jsonl"), self.prompts("edit.jsonl")
        self.decode = Load("decode", self.chat[:3], 1, REPLY_TOKENS, "decode_tokens_per_second")
        self.batch = Load("batch", self.chat, 16, REPLY_TOKENS, "output_tokens_per_second")
        self.prefill = Load(
            "prefill", [self.text(PREFILL_TOKENS)], 1, 1, "prefill_tokens_per_second"
        )
        one, many = self.decode.figure, self.batch.figure
        # These replies end where the model ends them, as a text that runs on would repeat itself.
        self.speculation = [
            Load("edit, 1 stream", self.edit, 1, 400, one, ignore_eos=False),
            Load("chat, 1 stream", self.chat, 1, REPLY_TOKENS, one, ignore_eos=False),
            Load("edit, 16 streams", self.edit * 4, 16, 400, many, ignore_eos=False),
            Load("chat, 16 streams", self.chat, 16, REPLY_TOKENS, many, ignore_eos=False),
        ]

    def prompts(self, workload: str) -> list[list[int]]:
        chats = cast(list[list[dict[str, str]]], read_workload(WORKLOADS / workload))
        return [self.render([SYSTEM, *chat]) for chat in chats]

    def render(self, chat: list[dict[str, str]]) -> list[int]:
        return self._tokenizer.encode(self._template.render([*chat]), add_bos=False)

    def text(self, tokens: int) -> list[int]:
        """Joins the workloads' prompts end to end, and repeats them if they are too short."""
        return list(islice(cycle(chain(*self.edit, *self.chat)), tokens))
