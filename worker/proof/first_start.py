"""The short proof that a rank gives before it first serves: rows alone against rows in a batch."""

from collections.abc import Callable

import torch

from paceline.kernels.interface.backend import Backend
from paceline.proto.control_pb2 import Launch, Limits
from paceline.proto.protocol.step_rows import most_captured_rows, most_logit_rows
from paceline.proto.system.errors import BrokenPromise
from paceline.worker.proof.case import Effort
from paceline.worker.proof.catalogue import Catalogue
from paceline.worker.proof.trial import Trial
from paceline.worker.spec.model import ModelSpec

_GPU_CONTEXT = 9216  # long enough that attention's keys go round all of its lanes
_GPU_REPEATS = 3


def check_first_start(
    launch: Launch, spec: ModelSpec, backend: Backend, progress: Callable[[], None]
) -> None:
    """It comes before the weights load, so that it has room and a refusal is quick."""
    on_gpu = launch.rank.HasField("gpu")
    effort = (_gpu_effort if on_gpu else _cpu_effort)(launch.limits)
    for case in Catalogue(spec, effort, half=launch.model.half_weights).all():
        progress()
        try:
            Trial(backend, case).require_invariance(_GPU_REPEATS * on_gpu)
        except BrokenPromise as error:
            raise BrokenPromise(
                f"rank {launch.rank.rank} ({backend.describe()}) refuses to serve: {error}; "
                "`paceline doctor` checks every kernel"
            ) from None
    torch.cuda.empty_cache()  # or the weights would be laid among the pieces that it leaves


def _gpu_effort(limits: Limits) -> Effort:
    """A kernel is compiled for its matrix's shape, so only the real ones prove anything."""
    return Effort(
        # In a graph, the experts meet a whole bucket from every rank.
        rows=max(limits.max_num_batched_tokens, most_captured_rows(limits) * limits.ranks),
        logit_rows=most_logit_rows(limits),
        context=min(limits.max_model_len, _GPU_CONTEXT),
        max_drafts=limits.max_drafts,
        ranks=limits.ranks,
        batches_only=True,
    )


def _cpu_effort(limits: Limits) -> Effort:
    """The same code runs for any shape, so a strip of each matrix is enough."""
    return Effort(
        rows=min(limits.max_num_batched_tokens, 24),
        logit_rows=3,
        context=min(limits.max_model_len, 272),
        max_drafts=limits.max_drafts,
        most_outputs=96,
        most_experts=4,
        batches_only=True,
    )
