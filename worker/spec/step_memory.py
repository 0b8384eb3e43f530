"""What a GPU's rank will keep back for its steps, estimated before there is a rank to measure."""

from paceline.proto.control_pb2 import Limits
from paceline.proto.protocol.step_rows import most_logit_rows, most_picked_rows
from paceline.worker.spec.drafters.drafter import DrafterSpec
from paceline.worker.spec.model import ModelSpec

GRAPH_OVERHEAD_BYTES = 512 << 20  # what the driver keeps for the graphs themselves


def reserve_bytes(spec: ModelSpec, drafter: DrafterSpec | None, limits: Limits) -> int:
    """No less than warm-up measures. It leaves out CUDA's and NCCL's own memory."""
    logits = (most_logit_rows(limits) + most_picked_rows(limits)) * spec.vocab_size * 4
    return logits + limits.max_num_batched_tokens * spec.hidden_size * 128 + GRAPH_OVERHEAD_BYTES
