"""DSpark: DFlash's block, picked left to right so that each draft can follow the one before."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.proto.wire_pb2 import DraftSpan
from paceline.worker.model.decoder import Decoder
from paceline.worker.model.load_context import LoadContext
from paceline.worker.runtime.model_drafter import Drafted, sample_drafts
from paceline.worker.spec.drafters.dspark import DsparkSpec
from paceline.worker.speculation.drafters.dflash import Dflash

_JUDGE = "confidence_head.proj."


class Dspark(Dflash):
    """Its confidence head gives each draft's odds, by which the controller cuts the block."""

    def __init__(self, load: LoadContext, spec: DsparkSpec, target: Decoder) -> None:
        super().__init__(load, spec, target)
        settings, checkpoint, rank = spec.settings, load.checkpoint, spec.settings.markov_rank
        self._markov, self._judge = None, None
        if rank:
            self._markov = (
                checkpoint.matrix({"markov_head.markov_w1.weight": settings.vocab_size}, rank),
                checkpoint.matrix({"markov_head.markov_w2.weight": settings.head_outputs}, rank),
            )
        self._judges_links = bool(rank) and settings.confidence_head_with_markov
        if settings.enable_confidence_head or checkpoint.has(f"{_JUDGE}weight"):
            inputs = settings.hidden_size + rank * self._judges_links
            self._judge = (
                checkpoint.vector(f"{_JUDGE}weight", 1, inputs),
                checkpoint.vector(f"{_JUDGE}bias", 1),
            )

    def _pick(self, spans: Sequence[DraftSpan], hidden: Tensor, logits: Tensor) -> list[Drafted]:
        backend, picks, odds = self._backend, list[Tensor](), list[Tensor]()
        hidden, logits = (torch.unflatten(each, 0, (len(spans), -1)) for each in (hidden, logits))
        (previous,) = backend.upload([np.array([span.tokens[-1] for span in spans], np.int32)])
        for index in range(min(max(span.count for span in spans), logits.shape[1])):
            scores, evidence = logits[:, index].contiguous(), hidden[:, index]
            if self._markov:
                link = backend.embed(self._markov[0], previous, 1.0)
                scores = scores + backend.linear(link, self._markov[1])
                evidence = torch.cat([evidence, link], 1) if self._judges_links else evidence
            if self._judge:
                odds.append((evidence * self._judge[0]).sum(1) + self._judge[1])
            rows = [(span, index) for span in spans]
            picks.append(sample_drafts(backend, self._vocabulary.of_target(scores), rows))
            previous = picks[-1].clamp_min(0)  # a pick that failed is -1
        made = backend.download([torch.stack(each, 1) for each in (picks, odds) if each]).get()
        return [Drafted(*each) for each in zip(*(table.tolist() for table in made), strict=True)]
