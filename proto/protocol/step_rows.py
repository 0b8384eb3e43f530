"""Limits on a step's rows: those that need logits, its largest tensor, and those of a graph."""

from paceline.proto.control_pb2 import Limits

MOST_SCORED_ROWS = 256  # of prompts whose logprobs were asked for, and of replies to verify
_ROWS_WORTH_DRAFTING = 512
# A paced chunk and the streams beside it. A larger step outlasts the launching of its kernels.
_ROWS_WORTH_CAPTURING = 768


def most_picked_rows(limits: Limits) -> int:
    """One for each span, and the drafts."""
    wanted = min(limits.max_num_seqs * (1 + limits.max_drafts), _ROWS_WORTH_DRAFTING)
    return min(max(wanted, limits.max_num_seqs), limits.max_num_batched_tokens)


def most_logit_rows(limits: Limits) -> int:
    return min(most_picked_rows(limits) + MOST_SCORED_ROWS, limits.max_num_batched_tokens)


def most_captured_rows(limits: Limits) -> int:
    """On one rank."""
    return min(_ROWS_WORTH_CAPTURING, limits.max_num_batched_tokens)
