"""How many blocks the window layers can need, which both sizes their pool and guards it."""

from paceline.proto.control_pb2 import Limits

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
