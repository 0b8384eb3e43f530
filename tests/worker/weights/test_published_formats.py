"""Each published format against its own library's reading of the same tensors."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from paceline.common.errors import StartupError
from paceline.kernels.interface.weights import dequantize
from paceline.worker.config.families.registry import read_config
from paceline.worker.config.shards import locate_tensors
from paceline.worker.step.dry_run import dry_run
from paceline.worker.weights.readers.reader import Wanted
from paceline.worker.weights.readers.registry import reader_for
from paceline.worker.weights.tensors import TensorFiles
from tests.checkpoints import FP8_CONFIG, WIDE, edit_json, edit_tensors, write_checkpoint
from tests.support.in_process import TOKENS, all_logits, held_bytes, load_executor
from tests.support.packers import PACKINGS, awq, gptq

QUERIES = "model.layers.0.self_attn.q_proj"
# Every row uses every expert, so that no rounding sends one elsewhere.
SIZES = {**WIDE, "num_hidden_layers": 1, "num_key_value_heads": 4, "num_experts": 3}
_AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return [
        write_checkpoint("qwen3_moe", tmp_path_factory.mktemp("wide"), stacked=stacked, **SIZES)
        for stacked in (False, True)
    ]


@pytest.fixture
def packed(originals, tmp_path):
    def pack(name, stacked=False):
        folder = shutil.copytree(originals[stacked], tmp_path / "packed")
        return folder, PACKINGS[name].apply(folder)

    return pack


def read(folder, name, shape, keep=slice(None)):
    reader = reader_for(read_config(folder).weights.stored)
    return dequantize(reader(Wanted(TensorFiles(locate_tensors(folder)), name, shape, keep)))


@pytest.mark.parametrize(
    ("packing", "stacked"),
    [(name, name == "mxfp4 blocks") for name in PACKINGS]
    + [(name, True) for name in ("int4 with zeros", "fp8 by row", "nvfp4")],
)
def test_a_checkpoint_loads_as_its_library_reads_it(originals, packed, tmp_path, packing, stacked):
    (folder, unpacked), original = packed(packing, stacked), originals[stacked]
    dry_run(str(folder))
    for name, expected in unpacked.items():
        # The libraries round each product to their own 16 bits.
        for keep in slice(None), slice(1, 3), slice(0):
            ours = read(folder, name, tuple(expected.shape), keep)
            assert_close(ours, expected[keep].float(), rtol=2**-7, atol=0)

    oracle = shutil.copytree(original, tmp_path / "oracle")
    tensors = load_file(original / "model.safetensors") | unpacked
    save_file({k: v.float().contiguous() for k, v in tensors.items()}, oracle / "model.safetensors")
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(oracle, dtype=torch.float32)
        expected = model(torch.tensor([TOKENS])).logits[0]
    ours, unquantised = (all_logits(load_executor(each), TOKENS) for each in (folder, original))
    assert (ours - expected).std() < 0.3 * (unquantised - expected).std()

    saved, count = (
        held_bytes(original) - held_bytes(folder),
        sum(map(torch.numel, unpacked.values())),
    )
    assert saved > count * (0.95 if "fp8" in packing else 1.35)
    assert held_bytes(folder, dummy=True) == pytest.approx(held_bytes(folder), rel=0.02)
    planned = read_config(original).weight_bytes() - read_config(folder).weight_bytes()
    assert planned == pytest.approx(saved, rel=0.04)


def _in_order(size, bits=4, sym=True):
    return gptq(size, sym=sym, desc_act=False, bits=bits)


_GPTQ = _in_order(32).config
_ATTENTION = {f"model.layers.0.self_attn.{each}_proj": {"bits": 8} for each in "qkvo"}


@pytest.mark.parametrize(
    ("config", "attention", "experts", "held"),
    [
        (
            _GPTQ | {"dynamic": {r"+:model\.layers\.0\.self": {"bits": 8}, "-:.*attn": {}}},
            *(_in_order(32, 8), _in_order(32), "bf16 int4"),
        ),
        (
            _GPTQ | {"dynamic": {".*experts": {"bits": 8, "group_size": 128}}},
            *(_in_order(32), _in_order(128, 8), "int4 int8"),
        ),
        (
            _in_order(-1, 8).config
            | {"dynamic": {"+:.*mlp": {"desc_act": True, "group_size": 64}}},
            *(_in_order(-1, 8), gptq(64, sym=True, desc_act=True, bits=8), "int8 bf16"),
        ),
        (
            _AUTO_ROUND | {"extra_config": _ATTENTION, "sym": False},
            *(_in_order(32, 8, sym=False), _in_order(32, sym=False), "bf16 int4"),
        ),
        (
            _AUTO_ROUND
            | {"packing_format": "auto_round:auto_awq", "extra_config": {"attn.*": {"bits": 16}}},
            *(None, awq(32), "bf16 int4"),
        ),
    ],
)
def test_modules_may_have_schemes_of_their_own(
    originals, tmp_path, config, attention, experts, held
):
    folder = shutil.copytree(originals[0], tmp_path / "packed")
    unpacked = replace(experts, modules=r"experts\.").apply(folder)
    if attention:
        unpacked |= replace(attention, modules=r"[qkvo]_proj").apply(folder)
    edit_json(folder / "config.json", quantization_config=config)
    dry_run(str(folder))
    for name, expected in unpacked.items():
        ours = read(folder, name, tuple(expected.shape), slice(1, 9))
        assert_close(ours, expected[1:9].float(), rtol=2**-10, atol=2**-24)

    plan = read_config(folder).weights
    parts = plan.of_part(0, "self_attn"), plan.of_experts(0, "mlp.experts")
    assert [each.name for each in parts] == held.split()
    oracle = shutil.copytree(originals[0], tmp_path / "oracle")
    edit_tensors(
        oracle, lambda x: x.update({k: v.half().contiguous() for k, v in unpacked.items()})
    )
    ours, expected = (all_logits(load_executor(each), TOKENS) for each in (folder, oracle))
    assert (ours - expected).std() < 0.05 * expected.std()


def test_int8_takes_the_lowest_code_and_negative_scales(originals, tmp_path):
    """AutoRound makes both, and rounding at load makes neither."""
    folder = shutil.copytree(originals[0], tmp_path / "packed")
    unpacked = _in_order(128, 8).apply(folder)

    def stretch(tensors):
        for module in (name.removesuffix(".weight") for name in unpacked):
            tensors[f"{module}.qweight"][::3] &= ~0xFFFF
            tensors[f"{module}.scales"][:, ::2] *= -1

    edit_tensors(folder, stretch)
    widened = {name: read(folder, name, tuple(x.shape)).half() for name, x in unpacked.items()}
    oracle = shutil.copytree(originals[0], tmp_path / "oracle")
    edit_tensors(oracle, lambda tensors: tensors.update(widened))
    ours, expected = (all_logits(load_executor(each), TOKENS) for each in (folder, oracle))
    assert (ours - expected).std() < 0.05 * expected.std()


def test_older_modelopt_folders_name_their_format_in_another_file(packed):
    folder, _ = packed("modelopt")
    before = all_logits(load_executor(folder), TOKENS)
    edit_json(folder / "config.json", quantization_config=...)
    stated = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    cached = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(1.0)}
    edit_tensors(folder, lambda tensors: tensors.update(cached))
    assert torch.equal(all_logits(load_executor(folder), TOKENS), before)


def test_gptq_v2_stores_its_zeros_as_they_are(packed):
    folder, unpacked = packed("gptq by row")
    before = read(folder, name := f"{QUERIES}.weight", shape := tuple(unpacked[name].shape))
    edit_tensors(folder, lambda tensors: tensors[f"{QUERIES}.qzeros"].add_(0x11111111))
    assert not torch.equal(read(folder, name, shape), before)
    config = PACKINGS["gptq by row"].config | {"checkpoint_format": "gptq_v2"}
    edit_json(folder / "config.json", quantization_config=config)
    assert torch.equal(read(folder, name, shape), before)


@pytest.mark.parametrize(
    ("packing", "part", "edit", "message"),
    [
        ("gptq", "qzeros", lambda t: t.zero_(), "qzeros is not what sym"),
        ("gptq", "g_idx", lambda t: t[:3].fill_(1), "g_idx does not put 128 inputs in each"),
        ("gptq", "g_idx", lambda t: t.copy_(t.flip(0)), "k_proj.weight differ in g_idx"),
        ("gptq", "bias", lambda t: t.fill_(1), "no use for tensor .*q_proj.bias"),
        ("int4", "weight_scale", lambda t: t[3].fill_(torch.inf), "weight_scale is not finite"),
        ("nvfp4", "weight_global_scale", lambda t: t.zero_(), "global_scale is not finite"),
        ("nvfp4", "weight_scale", lambda t: t.view(torch.uint8)[3].fill_(0x80), "a negative"),
        ("mxfp4", "weight_scale", lambda t: t[3].fill_(255), "weight_scale holds NaN"),
    ],
)
def test_faulty_tensors(packed, packing, part, edit, message):
    folder, _ = packed(packing)
    edit_tensors(folder, lambda tensors: edit(tensors[f"{QUERIES}.{part}"]))
    with pytest.raises(StartupError, match=message):
        load_executor(folder)


def _with_weights(**changes):
    config = PACKINGS["int4"].config
    scheme = config["config_groups"]["group_0"]
    return config | {"config_groups": {"one": scheme | {"weights": scheme["weights"] | changes}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' does not load; auto-r"),
        ({"load_in_4bit": True}, "load_in_4bit.*quant_method None"),
        ({"quant_method": "gptq", "bits": 3}, "quantization_config.bits = 3"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 48}, "group_size = 48 .*32 or 64"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "format = 'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:x": {"bits": 2}}}, "dynamic.*= 2"),
        (_AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "packing_format = "),
        (_AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "bits": 8}, "only 4 bits"),
        (_AUTO_ROUND | {"data_type": "mx_fp"}, "data_type = 'mx_fp'"),
        (_AUTO_ROUND | {"extra_config": {"x": {"bits": 2}}}, "extra_config.*= 2"),
        (_AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config = "),
        ({"quant_method": "awq", "version": "gemv"}, "version = 'gemv'"),
        ({"quant_method": "awq", "zero_point": False}, "zero_point = False"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo = 'W4A8_AWQ'"),
        (FP8_CONFIG | {"activation_scheme": "static"}, "activation_scheme = 'static'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "weight_block_size.0 = 64"),
        ({"quant_method": "compressed-tensors"}, "config_groups"),
        (_with_weights(num_bits=8), "int8 weights by group do not load"),
        (_with_weights() | {"format": "marlin-24"}, "format = 'marlin-24'"),
        (_with_weights() | {"transform_config": {"config_groups": {}}}, "transform_config = "),
        (_with_weights() | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_variants_are_refused_by_name_from_the_config_alone(
    originals, tmp_path, config, message
):
    shutil.copy(originals[0] / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(StartupError, match=message):
        read_config(tmp_path)


def _compressed(*ignore):
    return PACKINGS["int4"].config | {"ignore": list(ignore)}


_LAYER = "model.language_model.layers"
_EXEMPTIONS = {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}, "-:.*mtp.*": {}}
_MIXED = {
    f"{_LAYER}.0.linear_attn.out_proj": {"quant_algo": "FP8"},
    f"{_LAYER}.0.mlp.shared_expert.down_proj": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
}


@pytest.mark.parametrize(
    ("config", "bits"),
    [
        (_compressed("re:.*linear_attn.*"), (16, 4, 4)),
        (_compressed("mtp.layers.1.self_attn.o_proj", "re:.*shared_expert_gate$"), (4, 4, 4)),
        (_compressed(f"{_LAYER}.1.self_attn.o_proj"), (4, 16, 4)),
        ({"quant_method": "gptq", "bits": 4, "dynamic": _EXEMPTIONS}, (16, 16, 16)),
        ({"quant_method": "awq", "modules_to_not_convert": ["model.layers.0."]}, (16, 4, 16)),
        ({"quant_method": "awq", "modules_to_not_convert": ["mlp.gate", "self_attn"]}, (4, 16, 4)),
        (FP8_CONFIG | {"ignored_layers": [f"{_LAYER}.1.self_attn.o_proj"]}, (8, 16, 8)),
        ({"quant_algo": "NVFP4", "ignore": [f"{_LAYER}.1.self_attn*"]}, (4, 16, 4)),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": _MIXED}, (8, 16, 4)),
    ],
)
def test_planning_knows_which_parts_a_checkpoint_leaves_wider(hybrid, tmp_path, config, bits):
    shutil.copy(hybrid / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=config)
    plan = read_config(tmp_path).weights
    parts = (0, "linear_attn"), (1, "self_attn"), (0, "mlp.shared_expert")
    assert tuple(plan.of_part(*part).bits for part in parts) == bits
    assert plan.of_layers.bits == (8 if config.get("quant_method") == "fp8" else 4)
