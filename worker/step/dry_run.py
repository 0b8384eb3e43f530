"""A process that builds a model from the outline of a checkpoint, and prints why it cannot.

It runs the ranks' own loader, so the two never disagree about names, shapes and types.

    python -m paceline.worker.step.dry_run FOLDER [DRAFTER_KIND]
"""

import signal
import sys
from pathlib import Path

import torch

from paceline.kernels.reference.backend import ReferenceBackend
from paceline.proto.control_pb2 import DrafterSource, Launch, Model
from paceline.proto.system.errors import StartupError, in_one_line
from paceline.proto.system.parent import on_parents_death
from paceline.worker.parallel.dispatch import Alone
from paceline.worker.parallel.placement import Placement
from paceline.worker.spec.drafters.mtp import MtpSpec
from paceline.worker.spec.families.registry import read_config
from paceline.worker.step.loading import load_model
from paceline.worker.weights.outline import Outline


def dry_run(folder: str, drafter_kind: str = "") -> None:
    """Of the drafters, only MTP has tensors of its own in the model's checkpoint."""
    spec, launch = read_config(Path(folder)), Launch(model=Model(folder=folder))
    if drafter_kind == MtpSpec.kind:
        launch.drafter.CopyFrom(DrafterSource(kind=drafter_kind))
    dispatcher = Alone()
    dispatcher.placement = Placement(ranks=spec.experts or 1)  # some layouts copy a rank's experts
    load_model(launch, spec, ReferenceBackend(), dispatcher, checkpoint_type=Outline)


if __name__ == "__main__":
    on_parents_death(signal.SIGKILL)
    torch.set_num_threads(1)  # the ranks are still serving
    try:
        dry_run(*sys.argv[1:])
    except Exception as error:
        print(error if isinstance(error, StartupError) else in_one_line(error))
        sys.exit(1)
