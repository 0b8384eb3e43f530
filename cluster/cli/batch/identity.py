"""What a batch's results depend on, so that a run goes on only as it began."""

import hashlib

from paceline.cluster.planning.settings import Settings
from paceline.proto.control_pb2 import Launch

# The last release whose output could not be continued from the one before. The model's digest
# has the version of the arithmetic.
_FORMAT = "0.2.0"


def batch_identity(rank: Launch, settings: Settings) -> str:
    """Changes with whatever can change a result, and not with ranks, drafts or other speed-ups."""
    model = rank.model
    # Not the fitted pool, which follows the free memory.
    context = min(rank.limits.max_model_len, settings.kv_cache_tokens or rank.limits.max_model_len)
    names = model.name, *model.other_names
    facts = _FORMAT, rank.rank.gpu.name, context, model.digest, names, settings.seed
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
