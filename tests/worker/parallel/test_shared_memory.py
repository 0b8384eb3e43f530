"""Real processes exchange through shared memory what they would through Gloo."""

import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from torch.distributed import FileStore

from paceline.kernels.cpu.backend import CpuBackend
from paceline.worker.parallel.placement import Placement
from paceline.worker.parallel.transport import SharedMemoryTransport, TorchTransport
from tests.support.rigged_child import fork_server


def _rank(work, placement, folder, answers):
    store = FileStore(str(folder / "store"))
    backend = CpuBackend(2)  # Its kernels queue, and exchanges with them.
    transport = SharedMemoryTransport.join(backend, placement, store, folder / "socket")
    try:
        answers.send(work(backend, transport, placement, store))
    except Exception as error:
        answers.send(error)


@contextmanager
def running(work, count, folder, **layout):
    """Yields each rank's process, and the connection on which its result comes."""
    ranks = []
    try:
        for rank in range(count):
            ours, theirs = fork_server().Pipe()
            arguments = work, Placement(rank, count, **layout), folder, theirs
            ranks.append((fork_server().Process(target=_rank, args=arguments), ours))
            ranks[-1][0].start()
            theirs.close()
        yield ranks
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()


def join_gloo(placement, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    return TorchTransport.join("gloo", placement, torch.device("cpu"), store)


def differences_from_gloo(_, shared, placement, store):
    gloo = join_gloo(placement, store)
    rank, ranks, differences = placement.rank, placement.ranks, []
    everyone = torch.Generator().manual_seed(0)
    torch.manual_seed(rank)
    # Odd widths leave the rings at every alignment, and the widest go round them several times.
    for width in [1, 3, 1025] * 10 + [1_000_003, 7]:
        counts = torch.randint(4, (ranks, ranks), generator=everyone)
        sent, received = counts[rank].tolist(), counts[:, rank].tolist()
        rows, results = torch.randint(2**15, (sum(sent), width), dtype=torch.int32), []
        time.sleep(0.01 * (width == 3 and sum(sent) % 2))  # so that the others fall asleep
        for each in shared, gloo:
            everything = each.share(rows, counts.sum(1).tolist())
            results.append((each.exchange(rows, sent, received), everything))
        differences += [width for pair in zip(*results, strict=True) if not torch.equal(*pair)]
    return differences


@pytest.mark.parametrize("count", [2, 3])
def test_every_collective_equals_gloos(count, tmp_path):
    with running(differences_from_gloo, count, tmp_path) as ranks:
        assert [answers.recv() for _, answers in ranks] == [[]] * count


def wait_for_the_last(_, transport, placement, store):
    store.set(f"joined-{placement.rank}", "yes")
    if placement.rank == placement.ranks - 1:
        signal.pause()
    transport.share(torch.zeros(1, 8), [1] * placement.ranks)


def test_a_waiting_rank_sleeps_notices_a_death_and_leaves_no_file(tmp_path):
    with running(wait_for_the_last, 3, tmp_path) as ranks:
        FileStore(str(tmp_path / "store")).wait([f"joined-{rank}" for rank in range(3)])
        waiting, last = (psutil.Process(ranks[rank][0].pid) for rank in (0, 2))
        maps = Path(f"/proc/{waiting.pid}/maps").read_text()
        assert "/memfd:paceline-ranks" in maps
        assert "/dev/shm" not in maps
        last.suspend()  # frozen is not dead
        assert waiting.cpu_percent(0.5) < 20
        assert not ranks[0][1].poll()
        last.kill()
        assert [str(answers.recv()) for _, answers in ranks[:2]] == ["rank 2 has ended"] * 2
