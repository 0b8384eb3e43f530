"""Samples a row of codes for every sequence at once.

tests/support/speech_oracle.py says the same, slowly.

Invariant: `sample` reads no value on the host and its shapes follow from the batch's size alone,
so a CUDA graph can hold it. All that it remembers is in a pool indexed by slot.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend, Sampling
from paceline.kernels.interface.noise import noise_keys, seed_key
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.protocol.tokens import SpeechIds

_GREEDY_TEMPERATURE = 1e-5
_NEVER = 2**62


class CodeSampler:
    def __init__(self, backend: Backend, ids: SpeechIds, slots: int) -> None:
        self._backend, self._ids = backend, ids
        self._codebooks = torch.arange(ids.codebooks, device=backend.device)
        # From an EOC's row to the last, which completes the frame before it.
        self._wind_down = max(ids.codebooks - 2, 0)
        # Rows made, how many there will be in all, the seed's key and top-k.
        self._states = torch.zeros(slots, 4, dtype=torch.int64, device=backend.device)
        self._shapes = torch.zeros(slots, 3, device=backend.device)

    def admit(self, slot: int, options: GenerateRequest, history: Sequence[Sequence[int]]) -> None:
        """Overwrites all of the slot's state with what its rows so far imply."""
        later = range(self._ids.codebooks, len(history))
        eoc = next((step for step in later if history[step][0] == self._ids.eoc), _NEVER)
        greedy = options.temperature <= _GREEDY_TEMPERATURE or options.top_k == 1
        end = min(eoc + 1 + self._wind_down, _NEVER)
        state = np.array([len(history), end, seed_key(options.seed), options.top_k], np.int64)
        shape = np.array([0 if greedy else options.temperature, options.top_p, 0], np.float32)
        self._states[slot], self._shapes[slot] = self._backend.upload([state, shape])

    def sample(self, logits: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `logits[batch, codebooks, codes]`: codes, their logprobs, and who is now done.

        A code is -1 if its sequence was done already, or its logits are not finite.
        """
        backend, ids, (batch, books, _) = self._backend, self._ids, logits.shape
        logits, states = logits.flatten(0, 1), self._states[slots]
        step, end, seed, top_k = states.unsqueeze(2).unbind(1)
        shapes = self._shapes[slots].repeat_interleave(books, 0, output_size=batch * books)
        keys = noise_keys(seed, step, self._codebooks).view(-1)
        top_k = top_k.int().expand(batch, books).contiguous().view(-1)
        picks = backend.sample(logits, Sampling(shapes, top_k, keys))
        temperatures = shapes[:, :1].masked_fill(shapes[:, :1] == 0, 1)
        every_row = torch.arange(len(picks), dtype=torch.int32, device=picks.device)
        _, logprobs = backend.logprobs(logits / temperatures, every_row, picks, 0)

        picks, was_done, delayed = picks.view(batch, books), step >= end, self._codebooks > step
        codes = picks.masked_fill(delayed, ids.boc).masked_fill(was_done, -1)
        logprobs = logprobs.view(batch, books).masked_fill(delayed | was_done, 0)
        ends_here = (end == _NEVER) & (step >= books) & (codes[:, :1] == ids.eoc)
        end = torch.where(ends_here, step + 1 + self._wind_down, end)
        step = step + ~was_done
        self._states[slots, :2] = torch.cat([step, end], 1)
        return codes, logprobs, (step >= end).view(-1).int()
