"""A rank process: load, warm up, then step for ever. An idle rank waits on its socket."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch

from paceline.kernels.interface.backend import Backend
from paceline.kernels.interface.sizes import BLOCK_ROWS
from paceline.proto.control_pb2 import Launch, Report
from paceline.proto.inference_pb2 import RankInfo
from paceline.proto.protocol.encoding import grammar_address
from paceline.proto.system.errors import StartupError
from paceline.proto.wire_pb2 import Draft, Ready, Verdict, Verify
from paceline.worker.parallel.channel import Channel
from paceline.worker.parallel.rendezvous import Rendezvous
from paceline.worker.parallel.transport import Group
from paceline.worker.runtime.cuda import open_gpu
from paceline.worker.runtime.devices import open_cpu
from paceline.worker.runtime.executor import Executor
from paceline.worker.sampling.grammar import Grammars
from paceline.worker.sampling.picker import Picker
from paceline.worker.sampling.rule import PickRule
from paceline.worker.spec.drafters import read_drafter_config
from paceline.worker.spec.families.registry import read_config
from paceline.worker.speculation.counts import AdaptiveCounts, FixedCounts
from paceline.worker.speculation.drafters.ngram import NgramDrafter
from paceline.worker.speculation.drafters.remote import RemoteDrafter
from paceline.worker.speculation.speculator import Speculator
from paceline.worker.speech.picker import SpeechPicker
from paceline.worker.step.loading import load_model
from paceline.worker.step.rank_zero import RankZero
from paceline.worker.step.warm_up import make_executor

_SHORTEST_UNJUDGED_MATCH = 3
_SURE_MATCH = 6  # so long a match is used in place of a model's pass


def run_rank(launch: Launch, report: Callable[[Report], None]) -> NoReturn:
    # The kernels have their own threads; torch only allocates, copies and communicates.
    torch.set_num_threads(1)
    rendezvous = Rendezvous(launch, report)
    try:
        executor, ready = _load(launch, rendezvous, lambda share: report(Report(loaded=share)))
    except torch.OutOfMemoryError:
        raise StartupError(
            "the model does not fit: the GPU ran out of memory while loading or warming up; "
            "raise --ranks, or lower --max-num-batched-tokens or --gpu-memory-utilization"
        ) from None
    gc.freeze()  # or full collections would walk all of torch's objects in mid-step
    report(Report(warm=True))
    if launch.rank.rank == 0:
        _lead(launch, rendezvous, executor, ready)
    _follow(rendezvous.orders, executor, ready)


def _load(
    launch: Launch, rendezvous: Rendezvous, progress: Callable[[float], None]
) -> tuple[Executor, Ready]:
    config = read_config(Path(launch.model.folder), launch.model.int8)
    device = open_gpu(launch, config) if launch.rank.HasField("gpu") else open_cpu(launch)
    backend, group = device.backend, Group(launch.rank.rank, launch.limits.ranks)
    if group.size > 1:
        group = group.join(device.collectives, backend.device, rendezvous.store)
    model, drafter, weight_bytes = load_model(launch, config, backend, group, progress)
    drafter_kv = read_drafter_config(launch.drafter, config).kv_bytes_per_token if drafter else 0
    executor = make_executor(model, device, launch.limits, drafter, drafter_kv)
    info = RankInfo(
        backend=backend.describe(),
        weight_bytes=weight_bytes,
        kv_cache_tokens=model.kv_blocks * BLOCK_ROWS,
    )
    return executor, Ready(ranks=[info], device_kind=device.kind)


def _lead(launch: Launch, rendezvous: Rendezvous, executor: Executor, ready: Ready) -> NoReturn:
    router = rendezvous.orders
    workers = [rendezvous.connect_to(rank) for rank in range(1, launch.limits.ranks)]
    picker = _make_picker(launch, executor.model.backend)
    adaptive, remote = launch.rank.adaptive_drafts, None
    shortest_match = 1 if adaptive else _SHORTEST_UNJUDGED_MATCH
    if launch.drafter.kind:
        described = read_drafter_config(launch.drafter, executor.model.config)
        remote, shortest_match = RemoteDrafter(launch, described, executor, workers), _SURE_MATCH
    counts = AdaptiveCounts() if adaptive else FixedCounts()
    speculator = Speculator(NgramDrafter(shortest_match), remote, counts, picker)
    for rank, worker in enumerate(workers, 1):
        if (theirs := worker.receive(Ready)).device_kind != ready.device_kind:
            raise StartupError(
                f"rank {rank} is on {theirs.device_kind} and rank 0 on {ready.device_kind}, "
                "so replies would depend on their home"
            )
        ready.ranks.extend(theirs.ranks)
    router.send(ready)
    RankZero(executor, picker, speculator, router, workers).run()


def _make_picker(launch: Launch, backend: Backend) -> PickRule:
    if launch.model.HasField("speech"):
        return SpeechPicker(backend, launch.model.speech, launch.limits.max_num_seqs)
    grammars = Grammars(launch.model)
    grammars.prepare_in_background(grammar_address(launch))
    return Picker(backend, launch.model, grammars)


def _follow(leader: Channel, executor: Executor, ready: Ready) -> NoReturn:
    leader.send(ready)
    while True:
        order: Draft | Verify = leader.receive(Draft, Verify)  # type: ignore[assignment]
        if isinstance(order, Draft):
            leader.send(executor.draft(order))
        else:
            executor.forward(order)
            executor.commit(order, leader.receive(Verdict))
