"""One sequence's rows of codes, with plain control flow.

It is never used for serving. The tests hold sampler.py to it.
"""

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Sampling
from paceline.kernels.interface.noise import noise_key
from paceline.kernels.reference.backend import ReferenceBackend
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.tokens import SpeechIds


class RowSampler:
    def __init__(self, ids: SpeechIds, options: GenerateRequest) -> None:
        self.done = False
        self._ids, self._options = ids, options
        self._step, self._countdown = 0, 0

    def sample(self, logits: Tensor) -> tuple[list[int], list[float]]:
        """From `logits[codebooks, codes]`: the next row, and its logprobs."""
        books = self._ids.codebooks
        if self.done:
            return [-1] * books, [0.0] * books
        drawn = [self._draw(logits[book], book) for book in range(books)]
        if self._step < books:
            for book in range(self._step + 1, books):
                drawn[book] = self._ids.boc, 0.0
        elif self._countdown:
            self._countdown -= 1
            self.done = self._countdown == 0
        elif drawn[0][0] == self._ids.eoc:
            if books <= 2:
                self.done = True
            else:
                self._countdown = books - 2
        self._step += 1
        return [code for code, _ in drawn], [logprob for _, logprob in drawn]

    def _draw(self, logits: Tensor, book: int) -> tuple[int, float]:
        options = self._options
        if options.temperature <= 1e-5 or options.top_k == 1:
            code = int(logits.argmax())
            return code, float(logits.log_softmax(0)[code])
        sampling = Sampling(
            torch.tensor([[options.temperature, options.top_p, 0]]),
            torch.tensor([options.top_k]),
            torch.tensor([noise_key(options.seed, self._step, book)]),
        )
        code = int(ReferenceBackend().sample(logits[None], sampling))
        return code, float((logits / options.temperature).log_softmax(0)[code])
