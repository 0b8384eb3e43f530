"""The GPU backend: allocates outputs and launches the Triton kernels.

Invariant: no method reads a tensor's value, and every grid and buffer follows from shapes alone,
so any of them can be captured in a CUDA graph. What feeds a matmul is 16-bit, as is the KV cache.
"""

from typing import Any

import torch
from torch import Tensor

from paceline.kernels.gpu import attention, experts, matmul, picks, recurrence, rowwise
from paceline.kernels.gpu.launching import ceil_div, launch, power_of_two
from paceline.kernels.gpu.transfers import CudaTransfers
from paceline.kernels.interface.backend import (
    Adjustments,
    AttentionMetadata,
    DeltaRule,
    KvCache,
    Matrix,
    Routing,
    Sampling,
)
from paceline.kernels.interface.masks import CAUSAL, AttentionMask
from paceline.kernels.interface.sizes import BLOCK_ROWS
from paceline.kernels.interface.weights import Weights

_LEAST_SHARED_BYTES = 96 << 10  # of any GPU since Ampere


def _whole_row(size: int) -> dict[str, Any]:
    block = power_of_two(size)
    return {"SIZE": size, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


def _long_row(logits: Tensor) -> dict[str, Any]:
    return {**_whole_row(min(logits.shape[1], 4096)), "SIZE": logits.shape[1]}


class GpuBackend(CudaTransfers):
    """`dtype` is the 16-bit type of its weights, KV and matmul inputs."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        shared_bytes: int = _LEAST_SHARED_BYTES,
        hopper: bool = False,
    ) -> None:
        self.device, self._dtype, self._shared_bytes = device, dtype, shared_bytes
        self._hopper = hopper

    def describe(self) -> str:
        return f"{self.device}, {torch.cuda.get_device_name(self.device)}, {self._dtype}"

    def _new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pack(self, weights: Weights, *, gated: bool = False) -> Matrix:
        (count, rows, inputs), values, scales = weights.shape, weights.values, weights.scales
        if not weights.format.group:
            held = Weights.of_floats(values.to(self.device, self._dtype, copy=True))
            kind, data = held.format, held.values.contiguous()
        else:  # as bytes, since cards before sm_89 have no FP8 type
            assert scales is not None
            kind, data = weights.format, values.view(torch.int8).to(self.device, copy=True)
            data, scales = data.contiguous(), scales.to(self.device, copy=True)
        return Matrix(kind, data, count, rows // 2 if gated else rows, inputs, gated, scales=scales)

    def new_kv_cache(self, blocks: int, kv_heads: int, head_size: int) -> KvCache:
        keys = self._new(blocks, kv_heads, BLOCK_ROWS, head_size, dtype=self._dtype)
        return KvCache(keys, torch.empty_like(keys), kv_heads, head_size)

    def embed(self, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
        out, row = self._new(len(tokens), table.inputs), _whole_row(table.inputs)
        arguments = table.data, table.scales, tokens, out, float(scale)
        launch(rowwise.embed, (len(out),), *arguments, **matmul.format_of(table), **row)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out = self._new(*x.shape, dtype=self._dtype)
        launch(rowwise.rms_norm, (len(x),), x, weight, out, epsilon, **_whole_row(x.shape[1]))
        return out

    def norm_heads(self, x: Tensor, first: int, weights: Tensor, epsilon: float) -> None:
        grid, head = (len(x), len(weights)), _whole_row(weights.shape[1])
        launch(rowwise.norm_heads, grid, x, weights, epsilon, x.shape[1], first, **head)

    def gate(self, x: Tensor, gates: Tensor, *, silu: bool = False) -> None:
        launch(rowwise.gate, (len(x),), x, gates, gates.shape[1], silu, **_whole_row(x.shape[1]))

    def recur(self, x: Tensor, rule: DeltaRule, metadata: AttentionMetadata) -> Tensor:
        return recurrence.recur(x, rule, metadata)

    def linear(self, x: Tensor, matrix: Matrix, scale: float = 1.0) -> Tensor:
        dtype = self._dtype if matrix.gated else torch.float32
        out = self._new(len(x), matrix.outputs, dtype=dtype)
        matmul.linear(x.to(self._dtype), matrix, scale, out, False, self._shared_bytes)
        return out

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float) -> None:
        matmul.linear(x.to(self._dtype), matrix, scale, residual, True, self._shared_bytes)

    def rotation(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        out, row = self._new(len(positions), 2 * len(frequencies)), _whole_row(len(frequencies))
        launch(rowwise.rotation, (len(out),), positions, frequencies, out, **row)
        return out

    def attention(
        self,
        qkv: Tensor,
        rotation: Tensor,
        cache: KvCache,
        metadata: AttentionMetadata,
        scale: float,
        mask: AttentionMask = CAUSAL,
    ) -> Tensor:
        return attention.attention(qkv, rotation, cache, metadata, scale, mask, self._hopper)

    def route(
        self,
        x: Tensor,
        scorer: Matrix,
        top_k: int,
        padding: Tensor | None = None,
        renormalise: bool = True,
    ) -> Routing:
        chosen, weights = self._new(len(x), top_k, dtype=torch.int32), self._new(len(x), top_k)
        arguments = self.linear(x, scorer), padding, chosen, weights, top_k, renormalise
        launch(experts.route, (len(x),), *arguments, **_whole_row(scorer.outputs))
        return Routing(chosen, weights)

    def experts(
        self, x: Tensor, routing: Routing, first: int, gate_up: Matrix, down: Matrix
    ) -> Tensor:
        x = x.to(self._dtype)
        return experts.apply_experts(x, routing, first, gate_up, down, self._shared_bytes)

    def add_expert_sums(self, residual: Tensor, sums: Tensor, scale: float) -> None:
        rows, size = residual.shape
        parts = len(sums) // max(rows, 1)
        launch(experts.add_sums, (rows,), sums, residual, float(scale), parts, **_whole_row(size))

    def argmax(self, logits: Tensor) -> Tensor:
        out = self._new(len(logits), dtype=torch.int32)
        launch(picks.argmax, (len(out),), logits, out, **_long_row(logits))
        return out

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> Tensor:
        out, row = self._new(len(adjustments.rows), logits.shape[1]), _long_row(logits)
        masking = logits, adjustments.rows, adjustments.mask_of, adjustments.masks, out
        launch(picks.copy_masked, (len(out), ceil_div(row["SIZE"], row["BLOCK"])), *masking, **row)
        edits = adjustments.edit_starts, adjustments.edit_ids, adjustments.edit_terms
        launch(picks.edit, (len(out),), out, *edits, row["SIZE"], 512)
        return out

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        out = self._new(len(logits), dtype=torch.int32)
        arguments = logits, sampling.parameters, sampling.top_k, sampling.keys, out
        launch(picks.sample, (len(out),), *arguments, **_long_row(logits), maxnreg=128)
        return out

    def logprobs(
        self, logits: Tensor, rows: Tensor, tokens: Tensor, top: int
    ) -> tuple[Tensor, Tensor]:
        ids, values = self._new(len(rows), top, dtype=torch.int32), self._new(len(rows), top + 1)
        arguments = logits, rows, tokens, ids, values, top
        launch(picks.logprobs, (len(rows),), *arguments, **_long_row(logits))
        return ids, values
