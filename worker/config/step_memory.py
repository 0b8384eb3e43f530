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
    rows, bucket, ranks = limits.max_num_batched_tokens, most_captured_rows(limits), limits.ranks
    # All the homes may run a whole step at once. A drafter sees only its own home's rows.
    drafting = _pass(drafter.model, rows, rows) if drafter else 0
    eager = max(_logits(spec, limits), _pass(spec, rows, rows * ranks), drafting)
    captured = _pass(spec, bucket, bucket * ranks)
    return int(_MARGIN * (eager + captured)) + GRAPH_OVERHEAD_BYTES


def _logits(spec: ModelSpec, limits: Limits) -> int:
    """A rank holds its own rows' logits twice at most, and the hidden states of all the homes'.

    Its share of the vocabulary for every home is as large as its own rows' whole logits. Each of
    that share, the parts that it receives, their join and the sampler's copy is made from the last.
    """
    return 4 * most_logit_rows(limits) * (2 * spec.vocab_size + limits.ranks * spec.hidden_size)


def _pass(spec: ModelSpec, own_rows: int, all_rows: int) -> int:
    hidden = spec.hidden_size
    widest = max(block.work_bytes(hidden, own_rows, all_rows) for block in spec.blocks)
    return widest + _ROWS_BESIDE_A_LAYER * 4 * hidden * own_rows
