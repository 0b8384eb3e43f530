"""Quantised checkpoints, packed and unpacked by each format's own library.

A packer takes a matrix, and returns its tensors by suffix and the weights that they stand for.
"""

import re
from dataclasses import dataclass
from functools import partial

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoints import edit_json, edit_tensors
from tests.support.oracles import import_oracle

PROJECTIONS = r"(_proj(?!_[ab]\.)|_linear\.weight)"


@dataclass
class Packing:
    config: dict
    packer: object
    modules: str = PROJECTIONS

    def apply(self, folder):
        """Returns the weights that the library reads back, by their names in 16 bits."""
        unpacked = {}

        def convert(tensors):
            for name in [name for name in tensors if re.search(self.modules, name)]:
                parts, unpacked[name] = self.packer(tensors.pop(name))
                for part, tensor in parts.items():
                    if part.startswith("weight"):
                        part = name + part.removeprefix("weight")
                    else:
                        part = f"{name.removesuffix('.weight')}.{part}"
                    tensors[part] = tensor.contiguous()

        edit_tensors(folder, convert)
        edit_json(folder / "config.json", quantization_config=self.config)
        return unpacked


def _compress(scheme, weight):
    if weight.ndim == 3:
        parts, unpacked = zip(*(_compress(scheme, each) for each in weight), strict=True)
        stacked = {key: torch.stack([each[key] for each in parts]) for key in parts[0]}
        return stacked, torch.stack(unpacked)
    rounding, state = scheme.weights, {"weight": weight}
    if rounding.block_structure:
        groups = weight.unfold(0, 128, 128).unfold(1, 128, 128).flatten(2)
    else:
        groups = weight.unflatten(1, (-1, rounding.group_size or weight.shape[1]))
        groups = weight.view(1, -1) if rounding.strategy == "tensor" else groups
    if rounding.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        groups.amin(-1), groups.amax(-1), rounding, state.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    parts = compressor.compress(state, scheme)
    if (inputs := scheme.input_activations) and inputs.dynamic is not True:
        parts["input_global_scale" if rounding.num_bits == 4 else "input_scale"] = torch.ones(1)
    return parts, compressor.decompress(parts, scheme)["weight"]


def compressed(preset, packing, modules=PROJECTIONS, ignore=("lm_head",), **changes):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.format, scheme.weights = packing, scheme.weights.model_copy(update=changes)
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=packing,
        ignore=list(ignore),
        quantization_status="compressed",
    )
    return Packing(config.model_dump(mode="json"), partial(_compress, scheme), modules)


def _as_module(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=torch.float16)
    linear.weight.data = weight.half()
    return linear


def _scales_and_zeros(groups, symmetric, bits=4):
    """With a margin, as these packers do not clamp."""
    zeros = (
        torch.full(groups.shape[:2], 8.0) if symmetric else torch.randint(6, 10, groups.shape[:2])
    )
    scales, finer = groups.abs().amax(-1) / (6.9 if symmetric else 5.9), 2 ** (bits - 4)
    return (scales / finer).half(), (zeros * finer).half()


def _pack_awq(size, weight):
    gemm = import_oracle(
        "awq.modules.linear.gemm", bare=["awq", "awq.modules.linear"], absent=["accelerate"]
    )
    scales, zeros = _scales_and_zeros(weight.unflatten(1, (-1, size)), False)
    layer = gemm.WQLinear_GEMM.from_linear(_as_module(weight), 4, size, False, scales.T, zeros.T)
    return layer.state_dict(), gemm.dequantize_gemm(
        layer.qweight, layer.qzeros, layer.scales, 4, size
    ).T


def awq(size):
    config = {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}
    return Packing(config, partial(_pack_awq, size))


class _GptqPacker:
    def __init__(self, size, symmetric, scattered, bits=4):
        self._size, self._symmetric, self._scattered = size, symmetric, scattered
        self._bits, self._orders = bits, {}

    def __call__(self, weight):
        library = import_oracle(
            "auto_gptq.nn_modules.qlinear.qlinear_cuda",
            bare=["auto_gptq", "auto_gptq.nn_modules"],
            absent=["autogptq_cuda_64", "autogptq_cuda_256"],
        )
        outputs, inputs = weight.shape
        size, order = inputs if self._size < 0 else self._size, torch.arange(inputs)
        if self._scattered:
            # Matrices that read the same input share an order. Here, each `down` has its own.
            order = torch.randperm(inputs)
            order = order if outputs > inputs else self._orders.setdefault(inputs, order)
        groups = weight[:, order].unflatten(1, (-1, size))
        layer = library.QuantLinear(self._bits, self._size, inputs, outputs, bias=True)
        scales, zeros = _scales_and_zeros(groups, self._symmetric, self._bits)
        layer.pack(_as_module(weight), scales, zeros, (order.argsort() // size).int())
        parts, layer.autogptq_cuda_available = layer.state_dict(), False
        return parts, layer.float()(torch.eye(inputs)).T


def gptq(size, *, sym, desc_act, bits=4):
    config = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": size,
        "sym": sym,
        "desc_act": desc_act,
    }
    return Packing(config, _GptqPacker(size, sym, desc_act, bits))


def _pack_modelopt(weight):
    package = "modelopt.torch.quantization"
    library = import_oracle(
        f"{package}.qtensor.nvfp4_tensor",
        bare=["modelopt.torch", package, f"{package}.backends", f"{package}.qtensor"],
        absent=["omegaconf", "pulp", "pynvml"],
    )
    packed, scale, second = library.NVFP4QTensor.quantize(weight, 16)
    values = packed._quantized_data  # noqa: SLF001, as ModelOpt has no other name for them
    parts = {"weight": values, "weight_scale": scale, "weight_scale_2": second}
    unpacked = packed.dequantize(
        torch.float32, scale=scale, double_scale=second, block_sizes={-1: 16}
    )
    return parts | {"input_scale": torch.tensor(1.0)}, unpacked


def _pack_mxfp4(weight):
    parts, _ = compressed("MXFP4A16", "mxfp4-pack-quantized").packer(weight)
    blocks, scales = parts["weight_packed"].unflatten(-1, (-1, 16)), parts["weight_scale"]
    unpacked = convert_moe_packed_tensors(blocks, scales).mT
    return {"weight_blocks": blocks, "weight_scales": scales}, unpacked


PACKINGS = {
    "int4": compressed("W4A16", "pack-quantized"),
    "int4, experts only": compressed(
        "W4A16", "pack-quantized", r"experts\.", ["re:.*self_attn.*"], group_size=32
    ),
    "int4 with zeros": compressed("W4A16_ASYM", "pack-quantized", group_size=64),
    "int4 by row": compressed("W4A16", "pack-quantized", strategy="channel", group_size=None),
    "fp8 by row": compressed("FP8_DYNAMIC", "float-quantized"),
    "fp8 by tensor": compressed("FP8", "float-quantized"),
    "fp8 by block": compressed("FP8_BLOCK", "float-quantized", r"[qo]_proj|experts\.|[kv]_proj"),
    "nvfp4": compressed("NVFP4", "nvfp4-pack-quantized"),
    "mxfp4": compressed("MXFP4A16", "mxfp4-pack-quantized"),
    "mxfp4 blocks": Packing({"quant_method": "mxfp4"}, _pack_mxfp4, r"experts\."),
    "modelopt": Packing({"quant_method": "modelopt", "quant_algo": "NVFP4"}, _pack_modelopt),
    "awq": awq(64),
    "gptq": gptq(128, sym=True, desc_act=False),
    "gptq by row": gptq(-1, sym=False, desc_act=False),
    "gptq desc_act": gptq(32, sym=False, desc_act=True),
}
