"""Predicts a step in any layout, from the bytes that the ranks read and exchange.

Nothing overlaps on a rank, no step has drafts, and no expert is redundant.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benchmarks.limits import Machine
from benchmarks.routing_model import RecordedRouting
from paceline.proto.control_pb2 import Limits
from paceline.worker.config.layers import (
    AttentionSpec,
    BlockSpec,
    DenseSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LatentSpec,
)
from paceline.worker.config.layout import Layout
from paceline.worker.config.model import ModelSpec
from paceline.worker.config.traffic import ExpertTraffic
from paceline.worker.runtime.passes import buckets_for

_FLOAT_BYTES, _SUM_BYTES = 4, 8
# Rank 0 passes on each other home's plan and result. This assumes that doing so costs as much as
# sampling for so many sequences of its own.
_SEQUENCES_A_HOME_COSTS = 3
# These add up to the launches that tests/gpu/test_counts.py finds in a layer.
_KERNELS = {AttentionSpec: 6, LatentSpec: 14, GatedDeltaSpec: 9, DenseSpec: 3, ExpertsSpec: 6}

_WEIGHTS, _EXPERTS, _KV = (
    "attention's and dense weights",
    "the busiest rank's experts",
    "reading KV",
)
_GATHERS, _EXCHANGE = "gathers within a home", "the experts' exchange"
_STARTS, _PYTHON = "starting kernels", "waiting for Python"
_HEAD, _HOST = "the head, and logits to their homes", "rank 0's host"
_PARTS = _WEIGHTS, _KV, _EXPERTS, _GATHERS, _EXCHANGE, _STARTS, _PYTHON, _HEAD, _HOST


@dataclass(frozen=True)
class Link:
    latency: float  # seconds for one collective
    bytes_per_second: float  # into or out of one rank


@dataclass(frozen=True)
class Fabric:
    """Joins the ranks. Each `size` is the bytes that arrive at one rank, over all `collectives`."""

    inside: Link  # a node
    between: Link
    node_ranks: int
    hop_seconds: float = 0.0  # for each rank on a ring that spans nodes
    ring_links: int = 1  # A ring enters a node once, and may spread over so many ranks' links.

    def ring(self, size: float, ranks: int, collectives: int = 1) -> float:
        """Times all-gathers and reduce-scatters."""
        if ranks <= self.node_ranks:
            return self._in_a_node(size, ranks, collectives)
        speed = min(self.inside.bytes_per_second, self.ring_links * self.between.bytes_per_second)
        return collectives * (self.between.latency + ranks * self.hop_seconds) + size / speed

    def all_to_all(self, size: float, ranks: int, collectives: int = 1) -> float:
        if ranks <= self.node_ranks:
            return self._in_a_node(size, ranks, collectives)
        from_afar = size * (ranks - self.node_ranks) / (ranks - 1)
        return collectives * self.between.latency + from_afar / self.between.bytes_per_second

    def _in_a_node(self, size: float, ranks: int, collectives: int) -> float:
        link = self.inside
        return collectives * link.latency + size / link.bytes_per_second if ranks > 1 else 0


@dataclass(frozen=True)
class Device:
    """What one rank achieves."""

    machine: Machine
    value_bytes: int  # of a row's values between kernels
    kernel_seconds: float = 0.0  # that it idles between two kernels, even in a graph
    launch_seconds: float = 0.0  # that Python takes for a kernel or collective outside a graph


@dataclass(frozen=True)
class HostCosts:
    """Holds the CPU seconds that each kind of process spends on a token."""

    home: float  # outside the forward pass
    router: float
    frontend: float
    router_step: float = 0.0  # The router also spends this on each step, whatever its size.


class Batch(NamedTuple):
    """A step's work over all the homes, which share it evenly."""

    sequences: int
    context: int  # that a row attends to, on average
    width: int = 1  # of each sequence's span


@dataclass(frozen=True)
class Step:
    """Holds the seconds of a step's parts, by name."""

    on_ranks: dict[str, float]  # These follow one another.
    meanwhile: dict[str, float]  # Each of these runs beside the ranks, in other processes.

    @property
    def seconds(self) -> float:
        return max(sum(self.on_ranks.values()), *self.meanwhile.values())


@dataclass(frozen=True)
class Cluster:
    layout: Layout
    device: Device
    fabric: Fabric
    hosts: HostCosts
    routing: RecordedRouting
    frontends: int = 1
    has_graphs: bool = False

    @property
    def flags(self) -> str:
        return self.layout.flags + ("" if self.has_graphs else " --enforce-eager")

    def step(self, spec: ModelSpec, batch: Batch) -> Step:
        layout, forward = self.layout, _Pass(self, spec, batch)
        parts = _added(forward.layer(index, each.blocks) for index, each in enumerate(spec.layers))
        relayed = _SEQUENCES_A_HOME_COSTS * (layout.homes - 1)
        host = (forward.own_sequences + relayed) * self.hosts.home
        meanwhile = {
            "the router": self.hosts.router_step + batch.sequences * self.hosts.router,
            "each frontend": batch.sequences * self.hosts.frontend / self.frontends,
        }
        return Step({**parts, _HEAD: forward.head(), _HOST: host}, meanwhile)


class _Cost(NamedTuple):
    seconds: dict[str, float]
    launches: int  # of kernels and collectives


class _Pass:
    """Times the parts of one forward pass on the busiest rank."""

    def __init__(self, cluster: Cluster, spec: ModelSpec, batch: Batch) -> None:
        self._cluster, self._spec, self._batch = cluster, spec, batch
        self._layout, self._device, self._fabric = cluster.layout, cluster.device, cluster.fabric
        self.own_sequences = -(-batch.sequences // cluster.layout.homes)
        rows, buckets = (
            self.own_sequences * batch.width,
            buckets_for(Limits(max_num_batched_tokens=1 << 16)),
        )
        self._is_captured = cluster.has_graphs and rows <= buckets[-1]
        self._rows = next(each for each in buckets if each >= rows) if self._is_captured else rows
        self._real_rows = batch.sequences * batch.width
        self._all_rows = self._rows * cluster.layout.homes if self._is_captured else self._real_rows

    def layer(self, index: int, blocks: tuple[BlockSpec, ...]) -> dict[str, float]:
        """Python launches beside the device's work, but not while it plans a sparse exchange."""
        costs = [cost for block in blocks for cost in self._block(index, block)]
        launches, parts = (
            sum(each.launches for each in costs),
            _added(each.seconds for each in costs),
        )
        parts[_STARTS] = launches * self._device.kernel_seconds
        if not self._is_captured:
            on_device = sum(parts.values()) - parts[_PYTHON]
            parts[_PYTHON] += max(launches * self._device.launch_seconds - on_device, 0)
        return parts

    def head(self) -> float:
        """Each rank computes its share for all the rows, and an all-to-all takes them home."""
        spec, layout, sequences = self._spec, self._layout, self._batch.sequences
        states = (sequences - self.own_sequences) * spec.hidden_size * self._device.value_bytes
        logits = _FLOAT_BYTES * spec.vocab_size * self.own_sequences
        products = sequences * spec.vocab_size * spec.hidden_size / layout.ranks
        return (
            (self._fabric.ring(states, layout.ranks) if layout.homes > 1 else 0)
            + self._multiply(spec.table_bytes / layout.ranks, products)
            + self._fabric.all_to_all(logits * (1 - 1 / layout.ranks), layout.ranks)
            + self._multiply(logits, 0)
        )

    def _block(self, index: int, block: BlockSpec) -> list[_Cost]:
        """Members gather the inputs of a block's last matrix, and then the residual."""
        residual = self._gather(self._spec.hidden_size * _FLOAT_BYTES)
        if not isinstance(block, ExpertsSpec):
            return [*self._up_to_the_residual(index, block), residual]
        costs = [self._experts(index, block), self._exchange(block)]
        if block.shared:
            costs += self._up_to_the_residual(index, block.shared)
            # Slices of the routed experts and of the shared one end in the same gather.
            costs += [] if self._layout.slices_experts else [residual]
        return costs

    def _up_to_the_residual(self, index: int, block: BlockSpec) -> list[_Cost]:
        inputs = _last_inputs(block) * self._device.value_bytes
        return [self._split_in_a_home(index, block), self._gather(inputs)]

    def _split_in_a_home(self, index: int, block: BlockSpec) -> _Cost:
        hidden, members, context = (
            self._spec.hidden_size,
            self._layout.home_ranks,
            self._batch.context,
        )
        size = block.weight_bytes(hidden, self._spec.weights, index, members).on_each
        weights = self._multiply(size, self._rows * block.weight_count(hidden, members))
        cached = sum(
            each.token_bytes * min(each.window or context, context) + 2 * each.slot_bytes(0)
            for each in block.caches(members)
        )
        products = self._rows * context * 2 * block.reach / members
        kv = self._multiply(self.own_sequences * cached, products)
        return _Cost({_WEIGHTS: weights, _KV: kv}, _KERNELS[type(block)])

    def _gather(self, row_bytes: int) -> _Cost:
        if (members := self._layout.home_ranks) == 1:
            return _Cost({}, 0)
        size = self._rows * row_bytes * (1 - 1 / members)
        return _Cost({_GATHERS: self._fabric.ring(size, members)}, 2)  # A kernel joins the parts.

    def _experts(self, index: int, block: ExpertsSpec) -> _Cost:
        layout, hidden, machine = self._layout, self._spec.hidden_size, self._device.machine
        holders = 1 if layout.slices_experts else layout.ranks
        work = self._cluster.routing.work(block, self._real_rows, holders)
        share = block.routed_share(hidden, layout) if layout.slices_experts else 1
        size = (
            share * block.weight_bytes(hidden, self._spec.weights, index, 1).routed / block.experts
        )
        reading = work.woken * size / machine.bytes_per_second
        multiplying = (
            work.choices * share * 6 * block.inner_size * hidden / machine.operations_per_second
        )
        seconds = float(np.maximum(reading, multiplying).max(1).mean())
        return _Cost({_EXPERTS: seconds}, _KERNELS[ExpertsSpec])

    def _exchange(self, block: ExpertsSpec) -> _Cost:
        layout, hidden, rows = self._layout, self._spec.hidden_size, self._all_rows
        if layout.ranks == 1:
            return _Cost({}, 0)
        traffic = ExpertTraffic(block, hidden, layout, self._device.value_bytes)
        if self._is_captured or rows <= traffic.most_dense_rows:
            row_bytes, collectives = traffic.of_pass(rows, padded=self._is_captured)
            seconds = self._fabric.ring(rows * row_bytes / layout.ranks, layout.ranks, collectives)
            # Every rank also writes a sum for every row, whether or not it has any of its experts.
            sums = 0 if layout.slices_experts else self._multiply(rows * hidden * _SUM_BYTES, 0)
            return _Cost({_EXCHANGE: seconds + sums}, collectives + 1)
        work = self._cluster.routing.work(block, rows, layout.ranks)
        row_bytes, collectives = traffic.sparse(work.reach)
        busiest = work.imbalance * rows * row_bytes / layout.ranks
        seconds = self._fabric.all_to_all(busiest, layout.ranks, collectives)
        # Two copies to the device, one from it and a selection of rows come with the collectives.
        return _Cost({_EXCHANGE: seconds, _PYTHON: work.planning_seconds}, collectives + 4)

    def _multiply(self, size: float, products: float) -> float:
        machine = self._device.machine
        return max(size / machine.bytes_per_second, 2 * products / machine.operations_per_second)


def _added(seconds: Iterable[dict[str, float]]) -> dict[str, float]:
    listed = list(seconds)
    return {part: sum(each.get(part, 0) for each in listed) for part in _PARTS}


def _last_inputs(block: BlockSpec) -> int:
    match block:
        case AttentionSpec():
            return block.heads * block.cache.value_size
        case LatentSpec():
            return block.heads * block.value_size
        case GatedDeltaSpec():
            return block.value_heads * block.value_size
    assert isinstance(block, DenseSpec)
    return block.inner_size
