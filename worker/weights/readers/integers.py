"""Reads AWQ, GPTQ and AutoRound, and has what all int4 checkpoints share."""

import torch
from torch import Tensor

from paceline.common.errors import StartupError
from paceline.kernels.interface.formats import INT8
from paceline.kernels.interface.weights import Weights, pack_nibbles, unpack_nibbles
from paceline.worker.config.stored.format import int4_for
from paceline.worker.config.stored.integers import AutoRound, ByModule, Scheme
from paceline.worker.weights.readers.reader import Wanted, finite, read_floats

_AWQ_PLACES = 0, 4, 1, 5, 2, 6, 3, 7  # of a word's eight outputs, among its nibbles


def read_gptq(config: ByModule, wanted: Wanted) -> Weights:
    if not _is_packed(wanted):
        return read_floats(wanted)
    scheme = config.scheme_of(wanted.module)
    module, codes = _Columns(wanted, scheme.group_size, scheme.bits), 1 << scheme.bits
    words = module.words("qweight", -(-module.inputs * scheme.bits // 32), module.outputs)
    words = words[:, wanted.keep]
    values = words.T.flatten().view(torch.uint8).view(words.shape[1], 4 * len(words))
    zeros = (module.zeros[: module.outputs][wanted.keep] + config.zero_offset) & (codes - 1)
    if scheme.sym and (zeros != codes // 2).any():
        raise StartupError(
            f"tensor {wanted.module}.qzeros is not what sym and the checkpoint's format imply"
        )
    if scheme.bits == 8:
        return _byte_weights(wanted, scheme, values[:, : module.inputs], module.scales, zeros)
    own_zeros, indices = None if scheme.sym else zeros, f"{wanted.module}.g_idx"
    return int4_weights(wanted, values, module.scales, own_zeros, scheme.group_size, indices)


def read_awq(group_size: int, wanted: Wanted) -> Weights:
    if not _is_packed(wanted):
        return read_floats(wanted)
    module = _Columns(wanted, group_size)
    outputs = torch.arange(module.outputs)[wanted.keep]
    places = outputs // 8 * 8 + torch.tensor(_AWQ_PLACES)[outputs % 8]
    pairs = module.words("qweight", module.inputs, -(-module.outputs // 8)).view(torch.uint8)
    if len(outputs):
        even, odd = pairs[::2], pairs[1::2]
        pairs = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 0xF0], -1).flatten(1)
    values = pairs.T[places]
    return int4_weights(wanted, values, module.scales, module.zeros[places], group_size, "")


def read_auto_round(config: AutoRound, wanted: Wanted) -> Weights:
    if config.packs_as_awq:
        return read_awq(config.scheme_of(wanted.module).group_size, wanted)
    return read_gptq(config, wanted)


def group_count(inputs: int, group_size: int) -> int:
    return 1 if group_size < 0 else -(-inputs // group_size)


def int4_weights(
    wanted: Wanted, values: Tensor, scales: Tensor, zeros: Tensor | None, size: int, indices: str
) -> Weights:
    """Takes codes in groups of `size`. Any tensor named `indices` has each input's group."""
    inputs, kind = wanted.shape[-1], int4_for(size, has_zeros=zeros is not None)
    size = inputs if size < 0 else size
    stored = torch.arange(kind.groups(inputs)) * kind.group // size
    scales, zeros = scales[..., stored], None if zeros is None else zeros[..., stored].contiguous()
    factors = torch.ones(*scales.shape[:-1], 1)
    if scales.dtype is not torch.float16:
        # Less a power of two, a row's bf16 scales are exact in fp16, down to 2^-31 of its largest.
        peaks = scales.float().abs().amax(-1, keepdim=True).clamp_min(2.0**-100)
        factors = torch.ldexp(factors, peaks.frexp().exponent - 15)
        scales = (scales.float() / factors).half()
    values, order = values[..., : inputs // 2], _order(wanted, indices, size)
    if order is not None:
        values = pack_nibbles(unpack_nibbles(values).take_along_dim(order.unsqueeze(-2), -1))
        order = order.int()
    return Weights(kind, values.contiguous(), scales.contiguous(), zeros, factors, order)


def _order(wanted: Wanted, name: str, size: int) -> Tensor | None:
    """Returns the inputs sorted by group, or None if they are already."""
    if name not in wanted.tensors:
        return None
    *stack, _, inputs = wanted.shape
    groups = wanted.tensors.read(name, (*stack, inputs), [torch.int32, torch.int64])
    in_turn = torch.arange(inputs) // size
    if (groups == in_turn).all():
        return None
    ordered, order = (groups[wanted.keep] if stack else groups).sort(stable=True)
    if (ordered != in_turn).any():
        raise StartupError(f"tensor {name} does not put {size} inputs in each group")
    return order


class _Columns:
    """The tensors of a module that has a column for each output."""

    def __init__(self, wanted: Wanted, group_size: int, bits: int = 4) -> None:
        self._wanted, (self.outputs, self.inputs) = wanted, wanted.shape
        groups, name = group_count(self.inputs, group_size), f"{wanted.module}.scales"
        scales = wanted.tensors.read(name, (groups, self.outputs))
        self.scales = finite(name, scales[:, wanted.keep].T)
        zeros = self.words("qzeros", groups, -(-self.outputs * bits // 32))
        self.zeros = (unpack_nibbles(zeros) if bits == 4 else zeros.view(torch.uint8)).T
        # Some writers give every module a bias of zeros.
        bias = f"{wanted.module}.bias"
        if bias in wanted.tensors and not wanted.tensors.peek(bias).any():
            wanted.tensors.set_aside(bias)

    def words(self, name: str, *shape: int) -> Tensor:
        return self._wanted.tensors.read(f"{self._wanted.module}.{name}", shape, [torch.int32])


def _is_packed(wanted: Wanted) -> bool:
    return len(wanted.shape) == 2 and f"{wanted.module}.qweight" in wanted.tensors


def _byte_weights(
    wanted: Wanted, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor
) -> Weights:
    inputs = wanted.shape[-1]
    size = inputs if scheme.group_size < 0 else scheme.group_size
    order = _order(wanted, f"{wanted.module}.g_idx", size)
    if scheme.held_as == INT8 and order is None:
        stored = torch.arange(INT8.groups(inputs)) * INT8.group // size
        values = (codes ^ 128).view(torch.int8).contiguous()
        return Weights(INT8, values, scales[:, stored].float().contiguous())
    groups = (torch.arange(inputs) if order is None else order.argsort()) // size
    # Each product is rounded once, to the scales' type, as GPTQ's own kernels round it.
    products = (codes.float() - zeros[:, groups]) * scales[:, groups]
    return Weights.of_floats(products.to(scales.dtype).contiguous())
