"""The kinds of model drafter. Each has its class in worker/speculation/drafters."""

from pathlib import Path

from paceline.proto.control_pb2 import DrafterSource
from paceline.worker.spec.drafters.dflash import DflashSpec
from paceline.worker.spec.drafters.draft_model import DraftModelSpec
from paceline.worker.spec.drafters.drafter import DrafterSpec
from paceline.worker.spec.drafters.dspark import DsparkSpec
from paceline.worker.spec.drafters.eagle3 import Eagle3Spec
from paceline.worker.spec.drafters.mtp import MtpSpec
from paceline.worker.spec.drafters.shadow import ShadowSpec
from paceline.worker.spec.model import ModelSpec

# In the order in which they are tried. Any folder passes for a draft model.
KINDS: dict[str, type[DrafterSpec]] = {
    spec.kind: spec
    for spec in (MtpSpec, ShadowSpec, DsparkSpec, DflashSpec, Eagle3Spec, DraftModelSpec)
}


def read_drafter(source: DrafterSource, target: ModelSpec) -> DrafterSpec | None:
    """None for n-grams alone."""
    return KINDS[source.kind].read(Path(source.folder), target) if source.kind else None
