"""Warm-up as on GPUs, with the ranks as threads."""

import pytest
import torch

from paceline.kernels.cpu.backend import CpuBackend
from paceline.proto.control_pb2 import Launch, Limits
from paceline.proto.wire_pb2 import BlockChange, VerifyCommand
from paceline.worker.config import traffic
from paceline.worker.config.families.registry import read_config
from paceline.worker.parallel.dispatch import EveryRowToEveryRank
from paceline.worker.runtime.devices import Device
from paceline.worker.runtime.executor import Feed
from paceline.worker.step.loading import load_model
from paceline.worker.step.warm_up import make_executor
from tests.support.thread_ranks import QueueTransport, on_threads

LIMITS = {"max_num_seqs": 8, "max_num_batched_tokens": 32, "max_model_len": 64, "kv_blocks": 4}


@pytest.fixture(autouse=True)
def _sparse_from_a_few_rows(monkeypatch):
    monkeypatch.setattr(traffic, "PLANNING_BYTES", 4000)


def warm_up(folder, placement, transport):
    def spare_bytes(runs):
        for run in runs:
            run()
        return 1 << 20

    limits = Limits(ranks=placement.ranks, home_ranks=placement.home_ranks, **LIMITS)
    launch, backend = Launch(model={"folder": str(folder)}, limits=limits), CpuBackend(1)
    dispatcher = EveryRowToEveryRank(placement, transport)
    model = load_model(launch, read_config(folder), backend, dispatcher).model
    assert 1 < model.most_dense_rows < 32
    return make_executor(model, Device(backend, spare_bytes=spare_bytes), limits)


def test_a_ranks_work_grows_less_than_the_number_of_ranks(granite):
    def work(placement, transport):
        warm_up(granite, placement, transport)
        return transport.sent

    four, eight = (on_threads(work, ranks)[0] for ranks in (4, 8))
    # More of the passes are sparse, and have three collectives in a layer in place of two.
    assert eight.collectives < 1.2 * four.collectives
    assert four.nbytes < eight.nbytes < 2 * four.nbytes


def test_no_step_uses_a_kind_of_collective_that_warm_up_did_not(granite, monkeypatch):
    """NCCL makes the connections for each kind of collective in a group when it is first used."""
    kinds = {}  # for each rank's count of what it sent

    def noting(method):
        def note(transport, rows, *counts):
            is_gather = len(counts) == 1 and len(set(counts[0])) == 1
            kind = len(counts[0]), is_gather, rows.dtype
            kinds.setdefault(id(transport.sent), set()).add(kind)
            return method(transport, rows, *counts)

        return note

    for name in "exchange", "share":
        monkeypatch.setattr(QueueTransport, name, noting(getattr(QueueTransport, name)))

    def work(placement, transport):
        executor = warm_up(granite, placement, transport)
        warm = kinds.pop(id(transport.sent))
        for rows in [1, 1], [3, 3], [0, 5], [30, 30], [32, 7]:
            command = VerifyCommand(rows=rows, output_rows=[min(n, 1) for n in rows])
            command.blocks.append(BlockChange(ids=range(4)))
            if own := rows[placement.home]:
                command.fed_spans, tokens = (1, []) if own == 1 else (0, range(own))
                command.spans.add(width=own, tokens=tokens, output_rows=1)
            feed = None if placement.member else Feed(torch.tensor([5], dtype=torch.int32), [0])
            executor.forward(command, feed)
        return kinds[id(transport.sent)] - warm

    assert on_threads(work, 6, 3) == [set()] * 6
