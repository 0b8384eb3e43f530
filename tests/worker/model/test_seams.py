"""A new arrangement of blocks, a new Linear and a new embedder each need no change in a block."""

from dataclasses import dataclass, replace

import pytest
import torch

from paceline.kernels.cpu.backend import CpuBackend
from paceline.proto.control_pb2 import Launch
from paceline.proto.wire_pb2 import BlockChange, Span, VerifyCommand
from paceline.worker.config.families.registry import read_config
from paceline.worker.config.layers import LayerSpec
from paceline.worker.layers.batch import HostBatch
from paceline.worker.layers.load_context import LoadContext
from paceline.worker.model.decoder import Decoder, DecoderParts
from paceline.worker.model.vocabulary import TextEmbedder, load_text_vocabulary
from paceline.worker.parallel.dispatch import Alone
from paceline.worker.runtime.executor import Executor
from paceline.worker.step.loading import load_model
from tests.checkpoints import edit_tensors, write_checkpoint
from tests.support.in_process import KV_BLOCKS, TOKENS, all_logits, load_context, load_executor

PROMPT = TOKENS[:20]


def executor_of(load, vocabulary):
    model = Decoder(load, DecoderParts.load(load, vocabulary))
    model.caches.allocate(KV_BLOCKS)
    return Executor(model)


def give_each_block_a_layer(tensors):
    """Layer n's mixer becomes layer 2n, and its MLP layer 2n + 1."""
    layers = {name: tensors.pop(name) for name in list(tensors) if name.startswith("model.layers.")}
    for name, tensor in layers.items():
        index, rest = name.removeprefix("model.layers.").split(".", 1)
        offset = 0 if rest.startswith(("input_layernorm", "self_attn")) else 1
        tensors[f"model.layers.{2 * int(index) + offset}.{rest}"] = tensor


@pytest.mark.parametrize("output_rows", [1, len(PROMPT)])
def test_a_layer_may_be_only_a_mixer_or_only_an_mlp(granite, granite_copy, output_rows):
    edit_tensors(granite_copy, give_each_block_a_layer)
    usual = read_config(granite)
    spec = replace(usual, layers=tuple(map(LayerSpec.of, usual.blocks)))
    assert (spec.caches, spec.weight_bytes()) == (usual.caches, usual.weight_bytes())

    launch = Launch(model={"folder": str(granite_copy)})
    model = load_model(launch, spec, CpuBackend(1), Alone()).model
    model.caches.allocate(KV_BLOCKS)
    span = Span(width=len(PROMPT), tokens=PROMPT, prefill=True, output_rows=output_rows)
    logits = Executor(model).forward(VerifyCommand(spans=[span], blocks=[BlockChange(ids=[3, 1])]))
    assert torch.equal(logits, all_logits(load_executor(granite), PROMPT)[-output_rows:])


class SlicedLinear:
    """Computes each half of the outputs apart, as two ranks would."""

    def __init__(self, halves):
        self.halves = halves

    def __call__(self, x, scale=1.0):
        return torch.cat([half(x, scale) for half in self.halves], 1)


class Slicing(LoadContext):
    def linear_of(self, parts, gate=None, bias=None):
        whole = super().linear_of
        if len(parts) != 3:  # Only the queries, keys and values are sliced.
            return whole(parts, gate, bias)
        queries, *rest = parts.items()
        return SlicedLinear([whole(dict([queries])), whole(dict(rest))])


def test_the_load_context_alone_decides_what_a_linear_is(granite, monkeypatch):
    expected = all_logits(load_executor(granite), PROMPT)
    load = load_context(granite, CpuBackend(1), Slicing)
    sliced = executor_of(load, load_text_vocabulary(load))
    assert torch.equal(all_logits(sliced, PROMPT), expected)
    monkeypatch.setattr(SlicedLinear, "__call__", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        all_logits(sliced, PROMPT)


@dataclass(frozen=True)
class NextIds(TextEmbedder):
    def __call__(self, batch):
        return self.table(batch.tokens + 1, self.scale)


def test_the_embedder_makes_the_first_rows(granite):
    vocabulary = load_text_vocabulary(load := load_context(granite, CpuBackend(1)))
    embedder = NextIds(vocabulary.embedder.table, vocabulary.embedder.scale)
    logits = all_logits(executor_of(load, vocabulary._replace(embedder=embedder)), [4, 9, 6])
    assert torch.equal(logits, all_logits(load_executor(granite), [5, 10, 7]))


def test_rotary_positions_turn_the_heads_wherever_the_rows_are_cached(tmp_path):
    executor = load_executor(write_checkpoint("llama", tmp_path))
    model, span = executor.model, Span(tokens=PROMPT, output_rows=len(PROMPT))
    executor.update_tables(VerifyCommand(blocks=[BlockChange(ids=[0, 1])]))
    batch = HostBatch([span], None, executor.groups).upload(model.backend)
    usual = model.forward(batch)

    def change(positions):
        return (model.forward(replace(batch, rotary_positions=positions)) - usual).abs().max()

    # Attention sees only differences of rotary positions, so a shift changes only the rounding.
    assert change(batch.rotary_positions + 1000) < change(batch.rotary_positions * 2) / 10
