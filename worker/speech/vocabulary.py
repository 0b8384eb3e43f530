"""A speech model's embedder and head. Its tokens are rows of ids, laid out as SpeechIds says."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.kernels.interface.weights import Weights
from paceline.worker.layers.batch import Batch
from paceline.worker.layers.linear import Embedding
from paceline.worker.layers.load_context import LoadContext
from paceline.worker.model.vocabulary import Head, Vocabulary

_TEXT = "tied.embedding.text_embedding.weight"
_CODES = "tied.embedding.modality_embeddings.0.embedding.weight"
_HEAD = "tied.head.modality_heads.0.weight"


@dataclass(frozen=True)
class SpeechEmbedder:
    """Embeds a position as the sum of its ids' rows."""

    table: Embedding
    codebooks: int

    def __call__(self, batch: Batch) -> Tensor:
        rows = self.table(batch.tokens)
        rows = rows.view(-1, self.codebooks, rows.shape[1])
        total = rows[:, 0].clone(memory_format=torch.contiguous_format)
        for codebook in range(1, self.codebooks):  # Torch's own sum has no fixed order.
            total += rows[:, codebook]
        return total


def load_speech_vocabulary(load: LoadContext) -> Vocabulary:
    """Its table holds the codes, then a row of zeros, and then the text's tokens."""
    spec, tensors = load.model, load.checkpoint.tensors
    codes = tensors.read(_CODES, (spec.vocab_size, spec.hidden_size))
    text = tensors.read(_TEXT, (spec.text_vocab_size, spec.hidden_size))
    table = load.embedding_of(
        Weights.of_floats(torch.cat([codes, torch.zeros_like(codes[:1]), text]))
    )
    head = Head(load, _CODES if spec.tied_head else _HEAD)
    return Vocabulary(SpeechEmbedder(table, spec.codebooks), head, prefix="body.")
