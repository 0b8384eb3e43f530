"""From loaded weights to an executor that will not compile, capture or allocate KV again."""

from array import array
from collections.abc import Callable

import torch

from paceline.kernels.interface.backend import Backend
from paceline.kernels.interface.sizes import BLOCK_ROWS
from paceline.proto.control_pb2 import Limits
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.system.errors import StartupError
from paceline.proto.wire_pb2 import BlockChange, DraftSpan, Span, Verify
from paceline.worker.model.decoder import Decoder
from paceline.worker.runtime.devices import Device
from paceline.worker.runtime.executor import Executor
from paceline.worker.runtime.graphs import StepGraphs, buckets_for
from paceline.worker.runtime.model_drafter import ModelDrafter
from paceline.worker.sampling.rows import SampledRows, ScoredRows


def make_executor(
    model: Decoder,
    device: Device,
    limits: Limits,
    drafter: ModelDrafter | None = None,
    progress: Callable[[], None] = lambda: None,
) -> Executor:
    kv_blocks, most_rows = limits.kv_blocks, limits.max_num_batched_tokens
    if device.spare_bytes is None:
        _run_step(model, 1, 1)
    else:
        # Each power of two may pick other tiles, and only prefill is not captured.
        for power in range(most_rows.bit_length()):
            _run_step(model, 1 << power, 1 << power)
        # Graphs have a pool and a buffer of logits to themselves, for a bucket from every rank.
        graph_rows = buckets_for(limits)[-1] * model.placement.ranks * bool(device.capture)
        times = 1 + 2 * graph_rows / most_rows
        spare = device.spare_bytes(lambda: _run_step(model, most_rows, most_rows), times)
        block_bytes = BLOCK_ROWS * model.caches.plan.token_bytes
        kv_blocks = _fit_blocks(_least_of_all_ranks(model, spare) // block_bytes, limits)
    if drafter:
        _run_drafter(
            model, drafter, limits.max_num_seqs if device.spare_bytes else 1, limits.max_drafts
        )
    model.caches.allocate(kv_blocks)
    graphs = StepGraphs(model, limits, device.capture) if device.capture else None
    return Executor(model, graphs, drafter)


def _least_of_all_ranks(model: Decoder, value: int) -> int:
    own = torch.tensor([[value]], device=model.backend.device)
    return int(model.dispatcher.dispatch(own, [1] * model.placement.ranks).min())


def _fit_blocks(room: int, limits: Limits) -> int:
    if limits.kv_promised:  # free memory wavers, and --gpu-memory-utilization leaves slack
        return limits.kv_blocks
    if room < 1:
        raise StartupError(
            "the model does not fit: the weights and the largest step leave no room for KV; raise "
            "--ranks or --gpu-memory-utilization, or lower --max-num-batched-tokens"
        )
    if limits.kv_blocks > room:
        raise StartupError(
            f"--kv-cache-tokens {limits.kv_blocks * BLOCK_ROWS} does not fit: "
            f"the GPU has room for {room * BLOCK_ROWS}"
        )
    return limits.kv_blocks or room


def _run_step(model: Decoder, rows: int, output_rows: int) -> None:
    """Through every kernel and collective, with all the rows on one rank, and then on the next."""
    blocks = range(-(-rows // BLOCK_ROWS))
    model.caches.allocate(len(blocks))
    tokens = [0] * rows * model.spec.ids_per_token
    span = Span(width=rows, tokens=tokens, prefill=True, output_rows=output_rows)
    for span.home in range(model.placement.ranks):
        logits = Executor(model).forward(Verify(spans=[span], blocks=[BlockChange(ids=blocks)]))
        if model.placement.rank == 0:
            _pick(model.backend, logits.view(len(logits) * model.spec.ids_per_token, -1))


def _run_drafter(model: Decoder, drafter: ModelDrafter, spans: int, count: int) -> None:
    """Its caches hold nothing yet, so its drafts mean nothing."""
    model.caches.allocate(4)
    span = DraftSpan(position=1, tokens=[0], count=min(count, 2), top_p=1)
    for power in range(spans.bit_length()):
        drafter.draft([span] * (1 << power), {0: array("i", range(4))})


def _pick(backend: Backend, logits: torch.Tensor) -> None:
    sampled, scored = SampledRows(), ScoredRows()
    sampled.add(0, GenerateRequest(), 0, None, None)
    scored.add(range(1), 1)
    scored.score(backend, logits, sampled.pick(backend, logits, backend.argmax(logits)))
