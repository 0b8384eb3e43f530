"""Attention in plain torch, a row at a time. Tensors are [rows, heads, size]."""

from itertools import pairwise

import torch
from torch import Tensor

from paceline.kernels.interface.backend import AttentionMetadata
from paceline.kernels.interface.masks import AttentionMask
from paceline.kernels.interface.sizes import BLOCK_ROWS


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cosine, sine = rotation[:, None].chunk(2, dim=-1)
    low, high, rest = heads.tensor_split([cosine.shape[-1], 2 * cosine.shape[-1]], dim=-1)
    return torch.cat([low * cosine - high * sine, high * cosine + low * sine, rest], dim=-1)


def attend(
    queries: Tensor,
    new: tuple[Tensor, Tensor],
    pools: tuple[Tensor, Tensor],
    metadata: AttentionMetadata,
    scale: float,
    mask: AttentionMask,
    sinks: Tensor | None,
) -> Tensor:
    """`new` and `pools` are each keys and values."""
    heads, (_, kv_heads, value_size) = queries.shape[1], pools[1].shape
    out = torch.empty(len(queries), heads, value_size)
    sunk = torch.full((heads, 1), -torch.inf) if sinks is None else sinks[:, None]
    for span, (start, end) in enumerate(pairwise(metadata.span_starts.tolist())):
        if start == end:
            continue
        table = metadata.blocks[metadata.table_starts[span] :]
        positions = torch.arange(int(metadata.positions[end - 1]) + 1)
        kv_rows = table[positions // BLOCK_ROWS] * BLOCK_ROWS + positions % BLOCK_ROWS
        for pool, rows in zip(pools, new, strict=True):
            pool[kv_rows[start - end :]] = rows[start:end].half()
        for row in range(start, end if heads else start):
            own = int(metadata.positions[row]) + 1
            first = max(mask.first, own - mask.window if mask.window else 0)
            seen = kv_rows[first : None if mask.whole_span else own]
            keys, values = (pool[seen].float().transpose(0, 1) for pool in pools)
            scores = queries[row].reshape(kv_heads, heads // kv_heads, -1) @ keys.mT * scale
            masses = torch.cat([sunk, scores.flatten(0, 1)], 1).softmax(1)[:, 1:]
            out[row] = (torch.unflatten(masses, 0, (kv_heads, -1)) @ values).flatten(0, 1)
    return out.flatten(1)
