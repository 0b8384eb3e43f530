"""Any number of ranks inside the test's own process, as threads that exchange through queues."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue

import torch

from paceline.proto.wire_pb2 import BlockChange, CommittedRows, Span, VerifyCommand
from paceline.worker.parallel.dispatch import EveryRowToEveryRank
from paceline.worker.parallel.placement import Placement
from paceline.worker.parallel.transport import ExchangingTeam
from paceline.worker.runtime.executor import Executor
from tests.support.in_process import TOKENS, load_decoder, load_executor

_FAILED = object()


@dataclass
class Sent:
    """What one rank has sent to the others."""

    nbytes: int = 0
    collectives: int = 0


class QueueTransport:
    """Joins some of the ranks, and counts what this one sends."""

    def __init__(self, queues, rank, peers, sent):
        self._queues, self._rank, self._peers, self.sent = queues, rank, peers, sent

    def exchange(self, rows, sent, received):
        return self._swap(torch.split(rows, sent), received)

    def share(self, rows, counts):
        return self._swap([rows] * len(counts), counts)

    def team(self, placement):
        among = QueueTransport(self._queues, self._rank, placement.members, self.sent)
        return ExchangingTeam(placement, among)

    def _swap(self, parts, received):
        self.sent.collectives += 1
        for peer, part in zip(self._peers, parts, strict=True):
            self._queues[self._rank, peer].put(part.clone())
            self.sent.nbytes += part.nbytes * (peer != self._rank)
        parts = [self._queues[peer, self._rank].get(timeout=60) for peer in self._peers]
        if any(part is _FAILED for part in parts):
            raise ConnectionError("another rank has failed")
        assert list(map(len, parts)) == received
        return torch.cat(parts)


def on_threads(work, ranks, home_ranks=1, slices_experts=False):
    """Calls `work(placement, transport)` as every rank, and returns what each gives."""
    everyone = range(ranks)
    queues = {(source, target): SimpleQueue() for source in everyone for target in everyone}

    def run(rank):
        try:
            placement = Placement(rank, ranks, home_ranks, slices_experts)
            return work(placement, QueueTransport(queues, rank, everyone, Sent()))
        except BaseException:
            for peer in everyone:
                queues[rank, peer].put(_FAILED)
            raise

    with ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(run, rank) for rank in everyone]
    # The first cause is more telling than the failures that follow from it.
    for future in sorted(futures, key=lambda each: isinstance(each.exception(), ConnectionError)):
        future.result()
    return [future.result() for future in futures]


# A sequence reads two chunks, then verifies drafts of which one stays, and then decodes.
_STEPS = [(23, 23, 1), (9, 9, 9), (4, 2, 4), (1, 1, 1)]  # width, committed rows, output rows


def logits_of_a_reply(executor, start=0, homes=(0,), home_count=1):
    """Runs a sequence of TOKENS from `start` on each of `homes`. The other homes have no rows."""
    position, logits, has_rows = 0, [], executor.model.placement.home in homes
    for step, (width, committed, outputs) in enumerate(_STEPS):
        tokens = TOKENS[start + position :][:width]
        span = Span(position=position, width=width, tokens=tokens, output_rows=outputs)
        span.prefill = step < 2
        command = VerifyCommand(
            spans=[span] * has_rows,
            blocks=[BlockChange(ids=range(4))],
            rows=[width * (home in homes) for home in range(home_count)],
            output_rows=[outputs * (home in homes) for home in range(home_count)],
        )
        logits.append(executor.forward(command).clone())
        executor.commit(command, CommittedRows(committed_rows=[committed] * has_rows))
        position += committed
    return torch.cat(logits)


def assert_layout_equals_plain(folder, ranks, home_ranks=1, slices_experts=False, **options):
    """Each home runs another sequence, but the second of three or more has none."""
    count = ranks // home_ranks
    homes = [home for home in range(count) if home != 1 or count < 3]

    def work(placement, transport):
        dispatcher = EveryRowToEveryRank(placement, transport)
        executor = load_executor(folder, dispatcher=dispatcher, **options)
        return logits_of_a_reply(executor, placement.home, homes, count)

    by_rank = on_threads(work, ranks, home_ranks, slices_experts)
    alone = load_decoder(folder, **options)
    for home in homes:
        plain = logits_of_a_reply(Executor(alone), home)
        assert plain.isfinite().all()
        assert torch.equal(by_rank[home * home_ranks], plain)
