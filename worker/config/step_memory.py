"""What a GPU's rank will keep back for its steps, estimated before there is a rank to measure."""

from paceline.proto.control_pb2 import Limits
from paceline.proto.limits import home_count, most_captured_rows, most_logit_rows
from paceline.worker.config.drafters.drafter import DrafterSpec
from paceline.worker.config.layers import ExpertsSpec
from paceline.worker.config.layout import ONE_RANK, Layout
from paceline.worker.config.model import ModelSpec
from paceline.worker.config.traffic import ExpertTraffic, most_round_choices

GRAPH_OVERHEAD_BYTES = 512 << 20  # what the driver keeps for the graphs themselves
_ROWS_BESIDE_A_LAYER = 6  # the residual, its norm, and what drafters read
_GATHERED_ROWS = 2  # the members' columns of the residual, and their join
_MARGIN = 1.1


def reserve_bytes(spec: ModelSpec, drafter: DrafterSpec | None, limits: Limits) -> int:
    """Returns no less than warm-up measures, but leaves out CUDA's and NCCL's own memory."""
    rows, layout = limits.max_num_batched_tokens, Layout.of(limits)
    # All the homes may run a whole step at once.
    drafting = (
        _pass(drafter.model, rows, layout if drafter.is_split else ONE_RANK) if drafter else 0
    )
    eager = max(_logits(spec, limits), _pass(spec, rows, layout), drafting)
    captured = _pass(spec, most_captured_rows(limits), layout, padded=True)
    return int(_MARGIN * (eager + captured)) + GRAPH_OVERHEAD_BYTES


def _logits(spec: ModelSpec, limits: Limits) -> int:
    """A rank holds its own rows' logits twice at most, and the hidden states of all the homes'.

    Its share of the vocabulary for every home is as large as its own rows' whole logits. Each of
    that share, the parts that it receives, their join and the sampler's copy is made from the last.
    """
    return (
        4 * most_logit_rows(limits) * (2 * spec.vocab_size + home_count(limits) * spec.hidden_size)
    )


def _pass(spec: ModelSpec, rows: int, layout: Layout, *, padded: bool = False) -> int:
    hidden = spec.hidden_size
    widest = max(
        _unpadded_experts(block, hidden, rows, layout)
        if isinstance(block, ExpertsSpec) and not padded
        else block.work_bytes(hidden, rows, layout)
        for block in spec.distinct_blocks
    )
    beside = _ROWS_BESIDE_A_LAYER + (_GATHERED_ROWS if layout.home_ranks > 1 else 0)
    return widest + beside * 4 * hidden * rows


def _unpadded_experts(spec: ExpertsSpec, hidden: int, rows: int, layout: Layout) -> int:
    """Large passes use the sparse exchange, whose memory does not grow with the homes."""
    traffic = ExpertTraffic(spec, hidden, layout, value_bytes=2)
    if rows * layout.homes <= traffic.most_dense_rows:
        return spec.work_bytes(hidden, rows, layout)
    dense = spec.work_bytes(hidden, -(-traffic.most_dense_rows // layout.homes), layout)
    choices = most_round_choices(-(-rows // layout.home_ranks), spec.routing.top_k, layout.ranks)
    # For each, it holds a row that arrives, one of its own, the inner values and the output.
    return max(dense, choices * traffic.value_bytes * (3 * hidden + spec.inner_size))
