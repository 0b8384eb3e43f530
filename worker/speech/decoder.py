"""The decoder, for tokens that are rows of ids. SpeechIds says how its table is laid out."""

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Matrix
from paceline.kernels.interface.weights import Weights
from paceline.worker.layers.load_context import LoadContext
from paceline.worker.model.decoder import Decoder

_TEXT = "tied.embedding.text_embedding.weight"
_CODES = "tied.embedding.modality_embeddings.0.embedding.weight"
_HEAD = "tied.head.modality_heads.0.weight"


class SpeechDecoder(Decoder):
    """A position's embedding is the sum of its ids'."""

    def _embed(self, tokens: Tensor) -> Tensor:
        spec = self.spec
        rows = super()._embed(tokens).view(-1, spec.codebooks, spec.hidden_size)
        total = rows[:, 0].clone(memory_format=torch.contiguous_format)
        for codebook in range(1, spec.codebooks):  # torch's own sum has no fixed order
            total += rows[:, codebook]
        return total

    def _load_embedding(self, load: LoadContext) -> str:
        spec, checkpoint = self.spec, load.checkpoint
        codes = checkpoint.tensors.read(_CODES, (spec.vocab_size, spec.hidden_size))
        text = checkpoint.tensors.read(_TEXT, (spec.text_vocab_size, spec.hidden_size))
        table = torch.cat([codes, torch.zeros_like(codes[:1]), text])
        self.embedding = checkpoint.pack(Weights.of_floats(table))
        return "body."

    def _load_head(self, load: LoadContext, rows: range) -> Matrix:
        shape = self.spec.vocab_size, self.spec.hidden_size
        return load.checkpoint.share(_CODES if self.spec.tied_head else _HEAD, shape, rows)
