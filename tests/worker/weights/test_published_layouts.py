"""Tiny checkpoints, laid out as each model is published, give transformers' logits."""

import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import Mxfp4Config

from paceline.kernels.interface.weights import Weights, dequantize
from paceline.proto.control_pb2 import Launch
from paceline.worker.config.families.registry import read_config
from paceline.worker.layers.experts import load_router
from paceline.worker.parallel.dispatch import Alone
from paceline.worker.runtime.executor import Executor
from paceline.worker.runtime.model_drafter import DraftSpan
from paceline.worker.speculation.drafters import stepwise
from paceline.worker.step.loading import load_model
from tests.support.drafters import MtpOracle
from tests.support.in_process import (
    KV_BLOCKS,
    TOKENS,
    all_logits,
    assert_matches_transformers,
    load_context,
    load_executor,
    load_in_transformers,
)
from tests.support.published_layouts import LAYOUTS
from tests.support.unrounded import UnroundedRows

# A layer's modules, from public listings of the checkpoints. Hy3's, MiMo's and Gemma's experts
# are from code that loads them.
NORMS = "input_layernorm post_attention_layernorm"
ATTENTION = f"{NORMS} self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj"
NORMED = f"{ATTENTION} self_attn.q_norm self_attn.k_norm"
LATENT = f"""{NORMS} self_attn.q_a_proj self_attn.q_a_layernorm self_attn.q_b_proj
    self_attn.kv_a_proj_with_mqa self_attn.kv_a_layernorm self_attn.kv_b_proj self_attn.o_proj"""
ROUTED = "mlp.*_proj mlp.experts.N.*_proj mlp.gate mlp.gate.e_score_correction_bias"
SHARED = f"{ROUTED} mlp.shared_experts.*_proj"
MODULES = {
    **dict.fromkeys(["DeepSeek-V3", "Kimi-K2", "Kimi-K2.5", "GLM-4.7-Flash"], f"{LATENT} {SHARED}"),
    "GLM-4.5-FP8": f"{NORMED} {SHARED}",
    "gpt-oss-20b": f"""{ATTENTION} self_attn.sinks mlp.router
        mlp.experts.gate_up_proj_blocks mlp.experts.gate_up_proj_scales
        mlp.experts.gate_up_proj_bias mlp.experts.*_proj_blocks mlp.experts.*_proj_scales
        mlp.experts.*_proj_bias""",
    "MiniMax-M2.7": f"""{NORMED} block_sparse_moe.gate block_sparse_moe.e_score_correction_bias
        block_sparse_moe.experts.N.w1 block_sparse_moe.experts.N.w2
        block_sparse_moe.experts.N.w3""",
    "MiMo-V2-Flash": f"{ATTENTION} self_attn.attention_sink_bias {ROUTED}",
    "Hy3-FP8": f"""{NORMED} self_attn.k_cache.scale self_attn.v_cache.scale mlp.*_proj
        mlp.experts.N.*_proj mlp.router.gate mlp.expert_bias mlp.shared_mlp.*_proj""",
    "Gemma-4-26B-A4B-NVFP4": f"""{NORMED} mlp.*_proj experts.N.*_proj layer_scalar router.proj
        router.scale router.per_expert_scale pre_feedforward_layernorm pre_feedforward_layernorm_2
        post_feedforward_layernorm post_feedforward_layernorm_1 post_feedforward_layernorm_2""",
}
ROOTS = {"Kimi-K2.5": "language_model.model", "Gemma-4-26B-A4B-NVFP4": "model.language_model"}


class Widened(UnroundedRows):
    """4-bit weights would meet rows in int8, whose rounding could hide a small fault."""

    def pack(self, weights, *rest, **options):
        if weights.format.bits == 4:
            weights = Weights.of_floats(dequantize(weights).bfloat16())
        return super().pack(weights, *rest, **options)


def modules_of(folder, root):
    layer = re.compile(rf"{root}\.layers\.\d+\.(.*?)(\.(weight\w*|bias|input_scale))?")
    names = filter(None, map(layer.fullmatch, load_file(folder / "model.safetensors")))
    names = (re.sub(r"\.\d+\.", ".N.", name[1]) for name in names)
    return {re.sub(r"\.(gate|up|down)_proj", ".*_proj", name) for name in names}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_published_layout_matches_transformers(name, tmp_path):
    oracle = LAYOUTS[name].write(folder := tmp_path / "model")
    assert modules_of(folder, ROOTS.get(name, "model")) == set(MODULES[name].split())
    if read_config(folder).weights.of_layers.bits > 4:
        assert_matches_transformers(folder, oracle=oracle)
        return
    assert_matches_transformers(folder, Widened(1), oracle)
    served, widened = (all_logits(load_executor(folder, b), TOKENS) for b in (None, Widened(1)))
    assert (served - widened).abs().median() < 0.03 * widened.std()


def test_transformers_reads_gpt_oss_blocks_as_its_oracle_has_them(tmp_path):
    oracle = LAYOUTS["gpt-oss-20b"].write(folder := tmp_path / "model")
    read = load_in_transformers(folder, quantization_config=Mxfp4Config(dequantize=True))
    floats = load_in_transformers(oracle).state_dict()
    assert all(each.float().equal(floats[name]) for name, each in read.state_dict().items())


def test_an_fp32_router_is_not_rounded(tmp_path):
    oracle = LAYOUTS["MiniMax-M2.7"].write(folder := tmp_path / "model")
    name = "model.layers.0.block_sparse_moe.gate.weight"
    backend, stored = UnroundedRows(1), load_file(oracle / "model.safetensors")[name]
    load = load_context(folder, backend)
    experts, hidden = load.model.layers[0].mlps[0], load.model.hidden_size
    router = load_router(load.checkpoint, experts, "model.layers.0.", hidden)
    terms = backend.linear(torch.eye(stored.shape[1]), router.scorer).T.chunk(2)
    # This backend holds the terms in fp16, whose smallest step is 2**-24.
    torch.testing.assert_close(sum(terms), stored, rtol=2**-15, atol=2**-25)


def test_keys_and_values_that_share_blocks_are_told_by_their_scales(tmp_path):
    LAYOUTS["MiMo-V2-Flash"].write(folder := tmp_path / "model")
    stored = load_file(folder / "model.safetensors")
    keys = [f"model.layers.{index}.self_attn.k_proj.weight" for index in range(2)]
    # Two heads of 192 with two blocks each, and four heads in six blocks.
    assert [(len(stored[k]), len(stored[f"{k}_scale_inv"])) for k in keys] == [(384, 4), (768, 6)]


@pytest.fixture
def drafts_of(monkeypatch):
    """A folder's drafts after `tokens`, and their logits."""
    sample, rows = stepwise.sample_drafts, []

    def recording(backend, logits, spans):
        rows.append(logits[0].clone())
        return sample(backend, logits, spans)

    def draft(folder, tokens):
        rows.clear()
        launch = Launch(model={"folder": str(folder)}, drafter={"kind": "mtp"})
        launch.limits.max_num_seqs, launch.limits.max_drafts = 1, 3
        model, drafter, *_ = load_model(launch, read_config(folder), UnroundedRows(1), Alone())
        model.caches.allocate(KV_BLOCKS)
        all_logits(executor := Executor(model, drafter=drafter), tokens[:-1])
        made = executor.draft([DraftSpan(slot=0, position=1, tokens=tokens[1:], count=3)])
        return list(made[0].tokens), torch.stack(rows)

    monkeypatch.setattr(stepwise, "sample_drafts", recording)
    return draft


@pytest.mark.parametrize("name", ["DeepSeek-V3", "GLM-4.5-FP8", "GLM-4.7-Flash", "Hy3-FP8"])
def test_a_published_mtp_layer_is_ignored_or_drafts_as_its_oracle(name, drafts_of, tmp_path):
    # Every row uses every expert, so that no rounding sends one elsewhere.
    layout, folder, tokens = LAYOUTS[name], tmp_path / "model", TOKENS[:40]
    everyone = {"num_experts_per_tok": 6, "n_group": 1, "topk_group": 1}
    layout = replace(layout, sizes=layout.sizes | everyone)
    stated = layout.write_floats(folder)
    without = all_logits(load_executor(folder), tokens)
    oracle = MtpOracle(folder)
    assert torch.equal(all_logits(load_executor(folder), tokens), without)

    drafts, logits = drafts_of(folder, tokens)
    assert logits.std() > 1
    assert (logits - oracle.logits(tokens, drafts[:-1])).abs().max() < 0.02

    floats = layout.quantise(folder, stated)
    load_executor(folder)
    quantised, expected = (drafts_of(each, tokens)[1][0] for each in (folder, floats))
    assert (quantised - expected).std() <= 0.3 * (logits[0] - expected).std()
