"""Predicts a 16-bit decode step on many ranks from the bytes that they read and exchange."""

import math
from dataclasses import dataclass

from benchmarks.limits import Machine, chance_woken, layer_sizes
from paceline.worker.config.caches import CachePlan
from paceline.worker.config.model import ModelSpec

_LOGIT_BYTES, _SUM_BYTES = 4, 8
# Rank 0 passes on each other home's plan and result. This assumes that doing so costs as much as
# sampling for so many sequences of its own.
_SEQUENCES_A_HOME_COSTS = 3


@dataclass(frozen=True)
class Link:
    latency: float  # seconds for one exchange
    bytes_per_second: float  # into or out of one rank


@dataclass(frozen=True)
class HostCosts:
    """Holds the CPU seconds that each kind of process spends on a token."""

    home: float  # outside the forward pass
    router: float
    frontend: float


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
    ranks: int
    device: Machine  # what one rank achieves
    link: Link
    activation_bytes: int
    hosts: HostCosts
    frontends: int = 1

    def step(self, config: ModelSpec, sequences: int, context: int) -> Step:
        """Assumes that the sequences are spread evenly over the homes."""
        own, hidden = sequences / self.ranks, config.hidden_size
        rows = self._send((sequences - own) * hidden * self.activation_bytes)
        sums = self._send((sequences - own) * (hidden + 1) * _SUM_BYTES)
        on_ranks = {
            "weights and KV": self._layers(config, sequences, context),
            "exchanging rows and sums": len(config.layers) * (rows + sums),
            "the head, and its logits to their homes": rows + self._head(config, sequences),
            "rank 0's host": (own + _SEQUENCES_A_HOME_COSTS * (self.ranks - 1)) * self.hosts.home,
        }
        meanwhile = {
            "the router": sequences * self.hosts.router,
            "each frontend": sequences * self.hosts.frontend / self.frontends,
        }
        return Step(on_ranks, meanwhile)

    def _layers(self, config: ModelSpec, sequences: int, context: int) -> float:
        (described,), own = set(config.layers), sequences / self.ranks
        mixer, expert, experts, top_k = layer_sizes(described, config.hidden_size)
        # A layer waits for its busiest rank: the mean, plus the expected largest deviation.
        local, chance = experts / self.ranks, chance_woken(top_k / experts, sequences)
        spread = math.sqrt(2 * math.log(self.ranks) * local * chance * (1 - chance))
        woken = min(local * chance + spread, local)
        layer = self._multiply(mixer, own * mixer)
        layer += self._multiply(woken * expert, own * top_k * expert)
        kv = own * context * CachePlan(config.caches).token_bytes
        return len(config.layers) * layer + kv / self.device.bytes_per_second

    def _head(self, config: ModelSpec, sequences: int) -> float:
        """Each rank computes its share for all the rows, and an all-to-all takes them home."""
        share = config.vocab_size * config.hidden_size / self.ranks
        own_logits = _LOGIT_BYTES * config.vocab_size * sequences / self.ranks
        arriving = self._send(own_logits * (1 - 1 / self.ranks))
        sampling = own_logits / self.device.bytes_per_second
        return self._multiply(share, sequences * share) + arriving + sampling

    def _multiply(self, weights: float, products: float) -> float:
        device = self.device
        return 2 * max(weights / device.bytes_per_second, products / device.operations_per_second)

    def _send(self, size: float) -> float:
        return self.link.latency + size / self.link.bytes_per_second if self.ranks > 1 else 0
