"""A 16-bit decode step on many ranks, on paper, with the messages that the ranks exchange."""

import math
from dataclasses import dataclass

from benchmarks.limits import Machine, chance_woken, layer_sizes
from paceline.worker.config.caches import CachePlan
from paceline.worker.config.model import ModelSpec


@dataclass(frozen=True)
class Link:
    latency: float  # seconds for one exchange
    bytes_per_second: float  # into or out of one rank


@dataclass(frozen=True)
class Cluster:
    ranks: int
    device: Machine  # what one rank achieves
    link: Link
    activation_bytes: int
    rank_zero_seconds: float  # for each sequence
    router_seconds: float

    def phases(self, config: ModelSpec, sequences: int, context: int) -> dict[str, float]:
        """Seconds. They follow each other, but for the router, which works meanwhile."""
        layers, hidden, ranks = len(config.layers), config.hidden_size, self.ranks
        (described,) = set(config.layers)
        own, others = sequences / ranks, sequences - sequences / ranks
        attention, expert, count, top_k = layer_sizes(described, hidden)
        # A layer waits for its busiest rank: the mean, plus the expected largest deviation.
        local, woken = count / ranks, chance_woken(top_k / count, sequences)
        spread = math.sqrt(2 * math.log(ranks) * local * woken * (1 - woken))
        experts = min(local * woken + spread, local)
        layer = self._multiply(attention, own * attention)
        layer += self._multiply(experts * expert, own * top_k * expert)
        kv = own * context * CachePlan(config.caches).token_bytes / self.device.bytes_per_second
        head = config.vocab_size * hidden / ranks
        rows = self._send(others * hidden * self.activation_bytes)
        logits = 4 * sequences * config.vocab_size
        gather = self._send(logits * (1 - 1 / ranks)) + logits / self.device.bytes_per_second
        return {
            "weights and KV": layers * layer + kv,
            "exchange": layers * (rows + self._send(others * (hidden + 1) * 8)),
            "head": rows + self._multiply(head, sequences * head) + gather,
            "rank 0's host": sequences * self.rank_zero_seconds,
            "router": sequences * self.router_seconds,
        }

    def _multiply(self, weights: float, products: float) -> float:
        device = self.device
        return 2 * max(weights / device.bytes_per_second, products / device.operations_per_second)

    def _send(self, size: float) -> float:
        return self.link.latency + size / self.link.bytes_per_second if self.ranks > 1 else 0


def step_seconds(phases: dict[str, float]) -> float:
    return max(sum(phases.values()) - phases["router"], phases["router"])
