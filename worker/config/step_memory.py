"""What a GPU's rank will keep back for its steps, estimated before there is a rank to measure."""

from paceline.proto.control_pb2 import Limits
from paceline.proto.limits import most_captured_rows, most_logit_rows
from paceline.worker.config.drafters.drafter import DrafterSpec
from paceline.worker.config.model import ModelSpec

GRAPH_OVERHEAD_BYTES = 512 << 20  # what the driver keeps for the graphs themselves
_ROWS_BESIDE_A_LAYER = 6  # the residual, its norm, and what drafters read
_MARGIN = 1.1


def reserve_bytes(spec: ModelSpec, drafter: DrafterSpec | None, limits: Limits) -> int:
    """Returns no less than warm-up measures, but leaves out CUDA's and NCCL's own memory."""
    rows, logits, bucket = (
        limits.max_num_batched_tokens,
        most_logit_rows(limits),
        most_captured_rows(limits),
    )
    # Rank 0 holds them twice while it joins the ranks' shares, and copies those that it samples.
    copies = logits + (logits // limits.ranks if limits.ranks > 1 else 0)
    models = [spec, drafter.model] if drafter else [spec]
    eager = max(4 * spec.vocab_size * (logits + copies), *(_pass(m, rows, rows) for m in models))
    captured = _pass(spec, bucket, bucket * limits.ranks)
    return int(_MARGIN * (eager + captured)) + GRAPH_OVERHEAD_BYTES


def _pass(spec: ModelSpec, own_rows: int, all_rows: int) -> int:
    hidden = spec.hidden_size
    widest = max(block.work_bytes(hidden, own_rows, all_rows) for block in spec.blocks)
    return widest + _ROWS_BESIDE_A_LAYER * 4 * hidden * own_rows
