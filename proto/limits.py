"""The sizes that the router and the ranks must work out alike from a cluster's limits.

Limits on a step's rows: those that need logits, its largest tensor, and those of a graph.

How many blocks the window layers can need, which both sizes their pool and guards it.
"""

from paceline.proto.control_pb2 import Limits

MOST_SCORED_ROWS = 256  # of prompts whose logprobs were asked for, and of replies to verify
_ROWS_WORTH_DRAFTING = 512
# A paced chunk and the streams beside it. A larger step outlasts the launching of its kernels.
_ROWS_WORTH_CAPTURING = 768


def most_sampled_rows(limits: Limits) -> int:
    """One for each span, and the drafts."""
    wanted = min(limits.max_num_seqs * (1 + limits.max_drafts), _ROWS_WORTH_DRAFTING)
    return min(max(wanted, limits.max_num_seqs), limits.max_num_batched_tokens)


def most_logit_rows(limits: Limits) -> int:
    return min(most_sampled_rows(limits) + MOST_SCORED_ROWS, limits.max_num_batched_tokens)


def most_captured_rows(limits: Limits) -> int:
    """On one rank."""
    return min(_ROWS_WORTH_CAPTURING, limits.max_num_batched_tokens)


_PLANS_IN_FLIGHT = 2


def blocks_for_one(limits: Limits, most_rows: int) -> int:
    """A window, a block that is filling, verifies in flight, and a block that a chunk starts."""
    verifies, size = _PLANS_IN_FLIGHT * (1 + limits.max_drafts), limits.block_rows
    whole = -(-limits.window_rows // size) + 1 + -(-verifies // size) + 1
    return min(whole, -(-most_rows // size))


def blocks_for_chunks(limits: Limits) -> int:
    """Of all the prompts together."""
    return -(-_PLANS_IN_FLIGHT * limits.max_num_batched_tokens // limits.block_rows)


def most_long_sequences(limits: Limits) -> int:
    """That can run at once, if each may fill a window. Shorter ones claim less."""
    if not limits.window_blocks:
        return limits.max_num_seqs
    claimable = limits.window_blocks - blocks_for_chunks(limits)
    on_each = claimable // blocks_for_one(limits, limits.max_model_len)
    return min(on_each * limits.ranks, limits.max_num_seqs)
