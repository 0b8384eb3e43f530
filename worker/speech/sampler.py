"""The sampling rule for speech, which has no drafts and no grammar.

Each token is a row of codes, one for each codebook. tests/support/speech_oracle.py says the same,
slowly.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend, Sampling
from paceline.kernels.interface.noise import noise_keys, seed_key
from paceline.kernels.interface.transfers import Download
from paceline.proto.control_pb2 import Limits, Speech
from paceline.proto.inference_pb2 import GenerateRequest, Logprobs
from paceline.proto.limits import home_count, home_slots
from paceline.proto.tokens import SpeechIds
from paceline.proto.wire_pb2 import Admission
from paceline.worker.sampling.rule import NOT_FINITE, PendingSamples, Sampled, SampleOrder

_GREEDY_TEMPERATURE = 1e-5
_NEVER = 2**62


class CodeSampler:
    """Samples a row of codes for every sequence at once.

    Invariant: `sample` reads no value on the host, and its shapes follow from the batch's size
    alone, so a CUDA graph can hold it. All that it remembers is in a pool indexed by slot.
    """

    def __init__(self, backend: Backend, ids: SpeechIds, slots: int) -> None:
        self._backend, self._ids = backend, ids
        self._codebooks = torch.arange(ids.codebooks, device=backend.device)
        # This many rows follow an EOC's. The last of them completes the frame before the EOC.
        self._wind_down = max(ids.codebooks - 2, 0)
        # A state is the rows made, how many there will be in all, the seed's key and top-k.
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
        """Returns the codes of `logits[batch, codebooks, codes]`, their logprobs, and who is done.

        A code is -1 if its sequence was done already, or its logits are not finite.
        """
        backend, ids, (batch, books, _) = self._backend, self._ids, logits.shape
        logits, states = logits.flatten(0, 1), self._states[slots]
        step, end, seed, top_k = states.unsqueeze(2).unbind(1)
        shapes = self._shapes[slots].repeat_interleave(books, 0, output_size=batch * books)
        keys = noise_keys(seed, step, self._codebooks).view(-1)
        top_k = top_k.int().expand(batch, books).contiguous().view(-1)
        samples = backend.sample(logits, Sampling(shapes, top_k, keys))
        temperatures = shapes[:, :1].masked_fill(shapes[:, :1] == 0, 1)
        every_row = torch.arange(len(samples), dtype=torch.int32, device=samples.device)
        _, logprobs = backend.logprobs(logits / temperatures, every_row, samples, 0)

        samples, was_done, delayed = samples.view(batch, books), step >= end, self._codebooks > step
        codes = samples.masked_fill(delayed, ids.boc).masked_fill(was_done, -1)
        logprobs = logprobs.view(batch, books).masked_fill(delayed | was_done, 0)
        ends_here = (end == _NEVER) & (step >= books) & (codes[:, :1] == ids.eoc)
        end = torch.where(ends_here, step + 1 + self._wind_down, end)
        step = torch.where(was_done, step, step + 1)
        self._states[slots, :2] = torch.cat([step, end], 1)
        return codes, logprobs, (step >= end).view(-1).int()


class SpeechSampler:
    """Puts a `CodeSampler` behind the seam that the step loop samples through."""

    def __init__(self, backend: Backend, speech: Speech, limits: Limits) -> None:
        self._backend, ids = backend, SpeechIds(speech)
        self._ids, self._sampler = ids, CodeSampler(backend, ids, home_slots(limits))
        self._homes = home_count(limits)
        firsts = ids.of_codes([[0] * ids.codebooks])
        self._first_ids = torch.tensor(firsts, dtype=torch.int32, device=backend.device)
        self._wants_logprobs: dict[int, bool] = {}

    def admit(self, admission: Admission) -> None:
        parameters, ids = admission.parameters, self._ids
        history = ids.rows_of(admission.tokens[parameters.prompt_length * ids.codebooks :])
        self._sampler.admit(admission.slot // self._homes, parameters.options, history)
        self._wants_logprobs[admission.slot] = parameters.options.HasField("logprobs")

    def release(self, slot: int) -> None:
        del self._wants_logprobs[slot]

    def bars_feeding(self, slots: Sequence[int]) -> bool:
        return False

    def unready(self, slots: Sequence[int], patience: float) -> set[int]:
        return set()

    def forced_tokens(self, slot: int) -> Sequence[int]:
        return ()

    def count_legal(self, slot: int, drafts: Sequence[int]) -> int:
        return 0

    def launch(self, logits: Tensor, orders: Sequence[SampleOrder]) -> PendingSamples:
        sampling = [order.slot for order in orders if order.samples]
        (slots,) = self._backend.upload([np.array(sampling, np.int64) // self._homes])
        logits = logits.view(len(sampling), self._ids.codebooks, self._ids.codes)
        codes, *rest = self._sampler.sample(logits, slots)
        ids = torch.where(codes < 0, codes, codes + self._first_ids)
        wants_logprobs = {slot: self._wants_logprobs[slot] for slot in sampling}
        return _LaunchedCodes(ids, self._backend.download([ids, *rest]), orders, wants_logprobs)


class _LaunchedCodes:
    """A step's codes on their way from the device, with a row for each order that samples."""

    def __init__(
        self,
        ids: Tensor,
        download: Download,
        orders: Sequence[SampleOrder],
        wants_logprobs: Mapping[int, bool],
    ) -> None:
        self.tokens, self._download = ids, download
        self._orders, self._wants_logprobs = orders, wants_logprobs

    def ready(self) -> bool:
        return self._download.ready()

    def commit(self) -> list[Sampled]:
        rows = zip(*(each.tolist() for each in self._download.get()), strict=True)
        return [
            _outcome(self._wants_logprobs[order.slot], *next(rows))
            if order.samples
            else Sampled([])
            for order in self._orders
        ]


def _outcome(wants_logprobs: bool, ids: list[int], logprobs: list[float], done: int) -> Sampled:
    if min(ids) < 0:  # This also marks an over-run, which the router discards.
        return Sampled([], NOT_FINITE)
    scores = [Logprobs(logprob=logprob) for logprob in logprobs] if wants_logprobs else []
    return Sampled(ids, complete=bool(done), logprobs=scores)
