"""Tiny checkpoints with a published model's own config.json, tensor names and formats.

Only the sizes differ. transformers reads the same config, so it also checks how that is spelled.
"""

import json
import shutil
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from benchmarks.loads import SHAPES
from tests.checkpoints import (
    SHARED,
    WINDOWS,
    edit_json,
    edit_tensors,
    name_kimis_layers,
    randomise_vectors,
)
from tests.support.packers import PACKINGS, Packing

E4M3 = torch.float8_e4m3fn
_ALL = r"(?<!eh)_proj|_proj_with_mqa|\.w[123]"
_HELD_IN_BF16 = "kv_b_proj.weight"  # whatever its format
# More than one of FP8's blocks, with a ragged last one. Sizes that do not apply are left out.
_SIZES = SHARED | {"hidden_size": 160, "initializer_range": 0.1, "pad_token_id": 1}
_SIZES |= {"intermediate_size": 96, "moe_intermediate_size": 64, "first_k_dense_replace": 1}
_SIZES |= dict.fromkeys(["n_routed_experts", "num_local_experts", "num_experts"], 6)
_SIZES |= {"num_experts_per_tok": 3, "top_k_experts": 3}
del _SIZES["max_position_embeddings"]  # YaRN's factor must agree with it
# A head's keys and values straddle the blocks, as GLM-4.7-Flash's would.
_LATENT = {"num_key_value_heads": 6, "q_lora_rank": 144, "kv_lora_rank": 144}
_LATENT |= {"qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 32}


def in_blocks(weight):
    """With scales so unlike that a misplaced one shows."""
    rows, columns = weight.shape
    scales = 10 ** (torch.rand(-(-rows // 128), -(-columns // 128)) - 2.8)
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    values = (weight / each).to(E4M3)
    # transformers takes a block's size from the two shapes, so it needs whole blocks.
    whole = torch.nn.functional.pad(values.float(), (0, -columns % 128, 0, -rows % 128)).to(E4M3)
    read = Fp8Dequantize(None).convert({"weight": whole, "weight_scale_inv": scales})["weight"]
    return {"weight": values, "weight_scale_inv": scales}, read[:rows, :columns]


def _by_row(weight):
    return PACKINGS["fp8 by row"].packer(weight.float())  # GLM's scales are fp32


def _by_tensor(weight):
    scale = (weight.abs().max() / 440).bfloat16()
    values = (weight.float() / scale.float()).to(E4M3)
    parts = {"weight": values, "weight_scale": scale, "input_scale": torch.ones(1)}
    return parts, values.float() * scale.float()


def _pack(packer, modules, folder):
    return Packing({}, packer, rf"({modules})\.weight$").apply(folder)


def _pack_with_wide_routers(packer, modules, folder):
    routers = {}

    def widen(tensors):
        for name in [name for name in tensors if name.endswith(".gate.weight")]:
            wide = tensors[name].float() * (1 + torch.rand(tensors[name].shape) / 256)
            tensors[name] = routers[name] = wide

    edit_tensors(folder, widen)
    return routers | _pack(packer, modules, folder)


def _pack_gpt_oss(folder):
    def outputs_first(tensors):
        tensors |= {k: v.mT.contiguous() for k, v in tensors.items() if k.endswith("_proj")}

    edit_tensors(folder, outputs_first)
    unpacked = replace(PACKINGS["mxfp4 blocks"], modules="_proj$").apply(folder)
    return {name: weights.mT for name, weights in unpacked.items()}


def _pack_mimo(folder):
    """In the first layer, each KV head's keys and values are rounded together, as one matrix."""
    unpacked, (k, v) = {}, (f"model.layers.0.self_attn.{x}_proj.weight" for x in "kv")

    def by_kv_head(tensors):
        heads = zip(tensors[k].split(192), tensors[v].split(128), strict=True)
        parts, read = zip(*(in_blocks(torch.cat(head)) for head in heads), strict=True)
        for name, rows, blocks in (k, slice(192), slice(2)), (v, slice(192, None), slice(2, None)):
            tensors[name] = torch.cat([each["weight"][rows] for each in parts])
            tensors[f"{name}_scale_inv"] = torch.cat([x["weight_scale_inv"][blocks] for x in parts])
            unpacked[name] = torch.cat([each[rows] for each in read])
        tensors["model.mtp.layers.0.eh_proj.weight"] = torch.ones(1)

    edit_tensors(folder, by_kv_head)
    others = r"(q|gate|up|down|1\.self_attn\.[kv])_proj"
    return unpacked | _pack_with_wide_routers(in_blocks, others, folder)


def _pack_hy3(folder):
    cached = {f"model.layers.0.self_attn.{x}_cache.scale": torch.ones(1) for x in "kv"}
    edit_tensors(folder, lambda tensors: tensors.update(cached))
    return _pack(_by_tensor, _ALL, folder)


def _pack_gemma(folder):
    """ModelOpt stores each expert apart."""
    stacks = {}

    def split(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            module, _, own = name.rpartition(".")
            parts, stacks[name] = own.split("_")[:-1], []
            for index, matrix in enumerate(tensors.pop(name)):
                stacks[name].append([f"{module}.{index}.{part}_proj.weight" for part in parts])
                pieces = map(torch.clone, matrix.chunk(len(parts)))
                tensors.update(zip(stacks[name][-1], pieces, strict=True))

    edit_tensors(folder, split)
    read = _pack(PACKINGS["modelopt"].packer, r"experts\..*_proj", folder)
    return {
        name: torch.stack(
            [torch.cat([read[part] for part in parts]) for parts in experts]
        ).bfloat16()
        for name, experts in stacks.items()
    }


@dataclass
class Layout:
    shape: str
    sizes: dict = field(default_factory=dict)
    pack: object = None  # quantises a folder, and returns what its tensors then stand for
    config: dict = field(default_factory=dict)  # where this release differs from the shape

    def write(self, folder):
        """Returns a folder with the same weights as floats, for transformers."""
        return self.quantise(folder, self.write_floats(folder))

    def quantise(self, folder, stated):
        floats = shutil.copytree(folder, folder.with_name(f"{folder.name}-floats"))
        unpacked = self.pack(folder) if self.pack else {}
        unpacked |= {k: v.bfloat16() for k, v in unpacked.items() if k.endswith(_HELD_IN_BF16)}
        edit_tensors(floats, lambda t: t.update({k: v.contiguous() for k, v in unpacked.items()}))
        (folder / "config.json").write_text(json.dumps(stated))
        edit_json(folder / "config.json", **self.config)
        return floats

    def write_floats(self, folder):
        """Returns the config with its quantization_config, which the folder's lacks."""
        stated = json.loads((SHAPES / self.shape / "config.json").read_text())
        text = stated.get("text_config", stated)
        text |= {k: v for k, v in _SIZES.items() if k in text or k in SHARED} | self.sizes
        stated.get("vision_config", {}).update(_TOWERS.get(self.shape, {}))
        plain = json.loads(json.dumps(stated))
        for each in plain, plain.get("text_config", {}):
            each.pop("quantization_config", None)
            each.pop("auto_map", None)  # it names the publisher's code, which is not here
        known = json.loads(json.dumps(plain).replace('"kimi_k2"', '"deepseek_v3"'))
        config = transformers.AutoConfig.for_model(known.pop("model_type"), **known)
        auto = "AutoModelForImageTextToText" if text is not stated else "AutoModelForCausalLM"
        torch.manual_seed(0)
        model = getattr(transformers, auto).from_config(config, dtype=torch.float32)
        randomise_vectors(model)
        transformers.logging.disable_progress_bar()
        model.bfloat16().save_pretrained(folder)
        edit_tensors(folder, name_kimis_layers)
        (folder / "config.json").write_text(json.dumps(plain))
        return stated


_TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 8}
_TOWER |= {"num_attention_heads": 1}
_TOWERS = {
    "gemma-4-26b-a4b": _TOWER | {"num_key_value_heads": 1, "position_embedding_size": 4},
    "kimi-k2.5": _TOWER,
}
# Its first layer has experts, and a near-tie that flipped there would reach every later row.
_MINIMAX = {"head_dim": 32, "rotary_dim": 16, "num_hidden_layers": 1, "attn_type_list": [1]}
_MIMO = {"num_attention_heads": 4, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 4}
_MIMO |= {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], "sliding_window_size": 20}
# 144 has a root that bf16 holds, so that transformers scales alike in any type.
_GEMMA = {"hidden_size": 144, "head_dim": 16, "global_head_dim": 32, **WINDOWS}
_GEMMA |= {"num_global_key_value_heads": 1}

LAYOUTS = {
    "gpt-oss-20b": Layout("gpt-oss-20b", WINDOWS, _pack_gpt_oss),
    "DeepSeek-V3": Layout(
        "deepseek-v3",
        _LATENT | {"n_group": 3, "topk_group": 2},
        partial(_pack, in_blocks, _ALL),
    ),
    "Kimi-K2": Layout("kimi-k2", _LATENT, partial(_pack, in_blocks, _ALL)),
    "Kimi-K2.5": Layout(
        "kimi-k2.5",
        _LATENT,
        partial(_pack, PACKINGS["int4, experts only"].packer, r"\.experts\..*_proj"),
    ),
    "GLM-4.7-Flash": Layout("glm-4.7-flash", _LATENT),
    "GLM-4.5-FP8": Layout(
        "glm-4.5",
        {"head_dim": 32},
        partial(_pack, _by_row, rf"{_ALL}|shared_head\.head"),
        {"quantization_config": PACKINGS["fp8 by row"].config},
    ),
    "MiniMax-M2.7": Layout(
        "minimax-m2.7", _MINIMAX, partial(_pack_with_wide_routers, in_blocks, _ALL)
    ),
    "MiMo-V2-Flash": Layout("mimo-v2-flash", _MIMO, _pack_mimo),
    "Hy3-FP8": Layout(
        "hy3",
        {"head_dim": 32, "eod_token_id": None, "sep_token_id": None},
        _pack_hy3,
        {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}},
    ),
    "Gemma-4-26B-A4B-NVFP4": Layout(
        "gemma-4-26b-a4b",
        _GEMMA,
        _pack_gemma,
        {"quantization_config": PACKINGS["modelopt"].config},
    ),
}
