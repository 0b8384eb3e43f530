"""The embedding and the head of a drafter that may borrow its target's."""

import torch
from torch import Tensor

from paceline.common.errors import StartupError
from paceline.worker.layers.load_context import LoadContext
from paceline.worker.model.decoder import DecoderParts
from paceline.worker.model.vocabulary import TextEmbedder

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class DraftVocabulary:
    """Loads the drafter's own tables where it has them, and else uses the target's."""

    def __init__(self, load: LoadContext, head_outputs: int, target: DecoderParts) -> None:
        checkpoint, size = load.checkpoint, load.model.hidden_size
        self._tokens = load.model.vocab_size
        may_borrow, is_whole = size == target.spec.hidden_size, head_outputs == self._tokens
        if checkpoint.has(_EMBEDDING) or not may_borrow:
            self.embedder = TextEmbedder(load.embedding(_EMBEDDING, self._tokens, size), 1.0)
        else:  # A borrowed table is read at the scale that its owner reads it at.
            self.embedder = TextEmbedder(target.embedder.table, target.spec.embedding_scale)
        if checkpoint.has(_HEAD) or not (may_borrow and is_whole):
            self.head = load.linear({_HEAD: head_outputs}, size)
        else:
            self.head = target.head.whole()
        self._ids = None if is_whole else self._load_ids(load, head_outputs)
        checkpoint.tensors.set_aside("d2t", "t2d")

    def of_target(self, logits: Tensor) -> Tensor:
        """Moves the head's logits to the target's ids, which key the noise that the two share."""
        if self._ids is None:
            return logits
        whole = logits.new_full((len(logits), self._tokens), -torch.inf)
        return whole.index_copy_(1, self._ids, logits)

    def _load_ids(self, load: LoadContext, count: int) -> Tensor:
        offsets = load.checkpoint.tensors.read("d2t", (count,), [torch.int32, torch.int64])
        ids = offsets.long() + torch.arange(count, device=offsets.device)
        if not 0 <= int(ids.min()) <= int(ids.max()) < self._tokens:
            raise StartupError("tensor d2t leads outside the target's vocabulary")
        return ids.to(load.backend.device)
