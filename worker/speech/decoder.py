"""The decoder, for tokens that are rows of ids. SpeechIds says how its table is laid out."""

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Matrix
from paceline.worker.model.decoder import Decoder
from paceline.worker.model.load_context import LoadContext
from paceline.worker.weights.rows import Weights

_TEXT = "tied.embedding.text_embedding.weight"
_CODES = "tied.embedding.modality_embeddings.0.embedding.weight"
_HEAD = "tied.head.modality_heads.0.weight"


class SpeechDecoder(Decoder):
    def _embed(self, tokens: Tensor) -> Tensor:
        config = self.config
        rows = super()._embed(tokens).view(-1, config.codebooks, config.hidden_size)
        total = rows[:, 0].clone(memory_format=torch.contiguous_format)
        for codebook in range(1, config.codebooks):  # torch's own sum has no fixed order
            total += rows[:, codebook]
        return total

    def _load_embedding(self, load: LoadContext) -> str:
        config, checkpoint = load.config, load.checkpoint
        codes = checkpoint.read(_CODES, (config.vocab_size, config.hidden_size))
        text = checkpoint.read(_TEXT, (config.text_vocab_size, config.hidden_size))
        table = torch.cat([codes, torch.zeros_like(codes[:1]), text])
        self.embedding = checkpoint.pack(Weights(_CODES, table))
        return "body."

    def _load_head(self, load: LoadContext, rows: range) -> Matrix:
        shape = self.config.vocab_size, self.config.hidden_size
        return load.checkpoint.part(_CODES if self.config.tied_head else _HEAD, shape, rows)
