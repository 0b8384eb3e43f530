"""What a model drafter does on each rank, for the sequences whose home that is.

It has no collectives, so one that fails on a rank costs only that rank's drafts. Its KV lies in
extra layers of the target's blocks.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from paceline.kernels.interface.backend import Backend, Sampling
from paceline.kernels.interface.noise import noise_key
from paceline.kernels.interface.transfers import Array
from paceline.proto.wire_pb2 import Admission, DraftSpan
from paceline.worker.model.batch import BlockTables
from paceline.worker.model.decoder import HiddenStateHook
from paceline.worker.runtime.drafter_passes import DrafterPasses


class Drafted(NamedTuple):
    """At least a span's count of tokens; -1 stands for none."""

    tokens: Sequence[int]
    odds: Sequence[float] = ()  # as in Proposal


class ModelDrafter(HiddenStateHook, Protocol):
    """Built from a LoadContext, its DrafterSpec and the target."""

    passes: DrafterPasses
    catches_up: bool  # a span may have tokens before its anchor

    def draft(self, spans: Sequence[DraftSpan], tables: BlockTables) -> list[Drafted]: ...


def draft_span(admission: Admission, position: int, tokens: Sequence[int], count: int) -> DraftSpan:
    options = admission.parameters.options
    sampling = {
        name: getattr(options, name) for name in ("temperature", "top_p", "min_p", "top_k", "seed")
    }
    return DraftSpan(slot=admission.slot, position=position, tokens=tokens, count=count, **sampling)


def sample_drafts(
    backend: Backend, logits: Tensor, rows: Sequence[tuple[DraftSpan, int]]
) -> Tensor:
    """Each row is a span's draft of some index. With the target's noise, the two often agree."""
    arrays: list[Array] = [
        np.array([(s.temperature, s.top_p, s.min_p) for s, _ in rows], np.float32),
        np.array([span.top_k for span, _ in rows], np.int32),
        np.array([draft_key(span, index) for span, index in rows], np.int64),
    ]
    return backend.sample(logits, Sampling(*backend.upload(arrays)))


def draft_key(span: DraftSpan, index: int) -> int:
    return noise_key(span.seed, span.position + len(span.tokens) + index)
