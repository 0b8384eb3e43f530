"""What a batch's results depend on, so that a run goes on only as it began."""

import hashlib
from importlib.metadata import version

from paceline.cluster.planning.settings import Settings
from paceline.proto.control_pb2 import Launch


def batch_identity(rank: Launch, settings: Settings) -> str:
    """Changes with whatever can change a result, and not with ranks, drafts or other speed-ups."""
    model = rank.model
    # Not the fitted pool, which follows the free memory.
    context = min(rank.limits.max_model_len, settings.kv_cache_tokens or rank.limits.max_model_len)
    names = model.name, *model.other_names
    facts = version("paceline"), rank.rank.gpu.name, context, model.digest, names, settings.seed
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
