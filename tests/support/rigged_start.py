"""Faults of a rank's start. Most strike rank 1 alone, so that rank 0 is left waiting."""

import time
from dataclasses import replace
from functools import partial

from paceline.worker import rank
from tests.support.broken_backends import BatchDependentLinear
from tests.support.substitution import substitute


def note(path, value):
    with path.open("a") as lines:
        print(value, file=lines)


def crash(folder, make_executor, model, *arguments):
    if model.placement.rank == 1:
        note(folder / "crashes", 1)
        raise RuntimeError("a rigged fault")
    return make_executor(model, *arguments)


def hang(folder, load_model, launch, *arguments):
    """Each rank notes when it has nothing left to do but wait."""
    loaded = load_model(launch, *arguments) if launch.rank.rank == 0 else None
    note(folder / "stuck", launch.rank.rank)
    while loaded is None:
        time.sleep(1)
    return loaded


def load_slowly(folder, load_model, *arguments):
    """It makes a little progress at a time, until the test removes its file."""
    (loading := folder / "loading").touch()
    while loading.exists():
        arguments[-1](0.0)
        time.sleep(0.02)
    return load_model(*arguments)


def count_checks(folder, check, launch, *arguments):
    note(folder / "checks", launch.incarnation)
    check(launch, *arguments)


def open_batch_dependent(folder, open_cpu, launch):
    device = open_cpu(launch)
    return replace(device, backend=BatchDependentLinear(1)) if launch.rank.rank == 1 else device


START_FAULTS = {
    "crash-in-warm-up": ("make_executor", crash),
    "hang-in-loading": ("load_model", hang),
    "slow-loading": ("load_model", load_slowly),
    "counted-checks": ("check_first_start", count_checks),
    "batch-dependent": ("open_cpu", open_batch_dependent),
}


def rig_start(folder, fault):
    name, wrapper = START_FAULTS[fault]
    substitute(rank, name, partial(wrapper, folder, getattr(rank, name)))
