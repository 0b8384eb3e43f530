"""Weights rounded at load, and FP8 checkpoints against transformers' reading of them."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from paceline.common.errors import StartupError
from paceline.kernels.cpu.backend import CpuBackend
from paceline.kernels.interface.formats import INT4, INT8
from paceline.kernels.interface.weights import dequantize, quantize
from tests.checkpoints import WIDE, edit_json, edit_tensors, make_fp8, write_checkpoint
from tests.support.in_process import (
    TOKENS,
    all_logits,
    assert_matches_transformers,
    held_bytes,
    load_executor,
)

QUERIES = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_checkpoint("qwen3_moe", tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture
def fp8(wide, tmp_path):
    return make_fp8(shutil.copytree(wide, tmp_path / "fp8"))


def test_a_weight_is_rounded_to_its_nearest_step():
    weights = torch.randn(3, 700, 300).bfloat16() * torch.logspace(-3, 3, 300).bfloat16()
    weights[0, 0] = 0
    rounded = quantize(weights, INT8, weights.device)
    values = rounded.values
    steps = dequantize(replace(rounded, values=torch.ones_like(values)))
    assert ((dequantize(rounded) - weights).abs() <= 0.5001 * steps).all()
    assert (values[1:, :, 128:256].abs().amax(-1) == 127).all()
    assert torch.equal(quantize(weights[2, 5:9], INT8, weights.device).values, values[2, 5:9])


def test_int8_is_close_to_16_bits_in_about_half_the_memory(wide):
    exact, rounded = (all_logits(load_executor(wide, rounding=r), TOKENS) for r in (None, INT8))
    # The weights' rounding may cost 3%, and the rows' is as large and independent of it.
    assert 0 < (exact - rounded).abs().median() < 0.03 * 2**0.5 * exact.std()
    assert held_bytes(wide, INT8) < 0.55 * held_bytes(wide)


def test_int4_errs_less_than_rounding_each_group_to_its_largest_weight():
    weights = torch.randn(64, 1024).bfloat16()
    groups = weights.float().view(-1, 32)
    steps = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plainly = ((groups / steps).round().clamp(-8, 7) * steps - groups).square().sum()
    rounded = CpuBackend(1).quantize(weights, INT4)
    assert (dequantize(rounded) - weights).square().sum() < 0.82 * plainly


def test_int4_is_near_16_bits_in_a_third_of_the_memory(wide):
    exact, rounded = (all_logits(load_executor(wide, rounding=r), TOKENS) for r in (None, INT4))
    assert 0 < (exact - rounded).abs().median() < 0.3 * exact.std()
    assert held_bytes(wide, INT4) < 0.35 * held_bytes(wide)


@pytest.mark.parametrize(
    ("family", "stacked"), [("qwen3", False), ("qwen3_moe", False), ("qwen3_5_moe", True)]
)
def test_fp8_matches_transformers_and_stays_8_bit(family, stacked, tmp_path):
    oracle = write_checkpoint(family, tmp_path / "oracle", stacked=stacked, **WIDE)
    folder = make_fp8(shutil.copytree(oracle, tmp_path / "fp8"))
    stored = load_file(folder / "model.safetensors")
    assert held_bytes(folder) < 0.75 * held_bytes(oracle)
    assert held_bytes(folder, dummy=True) < 0.75 * held_bytes(oracle)
    for name in [name.removesuffix("_scale_inv") for name in stored if name.endswith("_inv")]:
        pair = {"weight": stored[name], "weight_scale_inv": stored.pop(f"{name}_scale_inv")}
        stored[name] = Fp8Dequantize(None).convert(pair)["weight"]
    save_file(stored, oracle / "model.safetensors")
    assert_matches_transformers(folder, oracle=oracle)


def test_the_comparison_notices_misplaced_scales(wide, fp8):
    before = all_logits(load_executor(fp8), TOKENS)
    name = f"{QUERIES}_scale_inv"
    edit_tensors(fp8, lambda tensors: tensors.update({name: tensors[name].flip(1)}))
    assert (all_logits(load_executor(fp8), TOKENS) - before).abs().amax(1).median() > 0.05


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(f"{QUERIES}_scale_inv"), "lacks tensor .*q_proj.weight_scale_inv"),
        (lambda t: t.update({f"{QUERIES}_scale_inv": torch.ones(1)}), r"scale_inv has shape \(1,"),
        (lambda t: t.update({QUERIES: t[QUERIES].bfloat16()}), "k_proj.weight is FP8 and .*q_proj"),
        (lambda t: t[QUERIES].view(torch.uint8)[3, 3].fill_(0xFF), "q_proj.weight.* holds NaN"),
        (lambda t: t[f"{QUERIES}_scale_inv"].fill_(torch.inf), "scale_inv is not finite"),
    ],
)
def test_faulty_fp8_tensors(fp8, edit, message):
    edit_tensors(fp8, edit)
    with pytest.raises(StartupError, match=message):
        load_executor(fp8)


def test_fp8_tensors_need_their_config(fp8):
    edit_json(fp8 / "config.json", quantization_config=...)
    with pytest.raises(StartupError, match=r"unsupported type torch\.float8_e4m3fn"):
        load_executor(fp8)
