"""The pre-norm decoder that every family describes."""

import sys
from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor

from paceline.kernels.interface.backend import Norm
from paceline.worker.balancing.load import ExpertLoad
from paceline.worker.config.model import ModelSpec
from paceline.worker.layers.batch import Batch
from paceline.worker.layers.forward_pass import ForwardPass, Residual
from paceline.worker.layers.layer import Layer, load_layer
from paceline.worker.layers.load_context import LoadContext
from paceline.worker.model.routed_experts import RoutingLog
from paceline.worker.model.vocabulary import Embedder, Head, Vocabulary

_EMBEDDING = -1  # its number among the tapped layers


class HiddenStateHook(Protocol):
    """A drafter that reads the target's hidden states as each step makes them."""

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        """It wants these layers' outputs. -1 is the embedding, and their count the final norm."""

    def observe(self, batch: Batch, features: list[Tensor]) -> None:
        """Like the rest of the step, it may be captured in a graph."""


@dataclass(frozen=True)
class DecoderParts:
    """A decoder's weights. They are loaded first, so that its drafter can borrow some."""

    spec: ModelSpec
    embedder: Embedder
    layers: list[Layer]
    norm: Norm
    head: Head

    @classmethod
    def load(cls, load: LoadContext, vocabulary: Vocabulary) -> Self:
        layers = [
            load_layer(load, layer, f"{vocabulary.prefix}layers.{index}.")
            for index, layer in enumerate(load.model.layers)
        ]
        norm = load.norm(f"{vocabulary.prefix}norm.weight")
        return cls(load.model, vocabulary.embedder, layers, norm, vocabulary.head)


class Decoder:
    """One rank's share of a model, with its caches."""

    def __init__(
        self,
        load: LoadContext,
        parts: DecoderParts,
        *,
        hook: HiddenStateHook | None = None,
        expert_load: ExpertLoad | None = None,
        routing_log: RoutingLog | None = None,
    ) -> None:
        """With a `routing_log`, which all ranks or none must have, the last layer drops no rows."""
        self.spec, self.backend, self.caches = load.model, load.backend, load.caches
        self.dispatcher, self.placement = load.dispatcher, load.dispatcher.placement
        self.most_dense_rows, self._sharded_experts = load.most_dense_rows, load.sharded_experts
        self.embedder, self.head = parts.embedder, parts.head
        self.expert_load, self.routing_log = expert_load, routing_log
        self._layers, self._norm, self._hook = parts.layers, parts.norm, hook
        self._taps = hook.tapped_layers if hook else ()
        last = len(self._layers) - 1
        needs_every_row = routing_log is not None or any(tap >= last for tap in self._taps)
        self._narrowing_layer = None if needs_every_row else last

    def rehearse_experts(self, choices: int) -> None:
        """Runs this rank's part of a sparse exchange, in every layer that may have one."""
        if self.most_dense_rows < sys.maxsize:
            for experts in self._sharded_experts:
                experts.rehearse(choices)

    def forward(self, batch: Batch) -> Tensor:
        """Returns the final hidden states of this rank's output rows."""
        residual, forward = Residual(self.backend, self.embedder(batch)), ForwardPass(batch)
        taps, features = self._taps, {}
        if _EMBEDDING in taps:
            features[_EMBEDDING] = residual.values().clone()
        with self.backend.queueing():
            for index, layer in enumerate(self._layers):
                layer.forward(residual, forward, last=index == self._narrowing_layer)
                if index in taps:
                    features[index] = residual.values().clone()
            hidden = features[len(self._layers)] = residual.normed(self._norm)
        if self.expert_load:
            self.expert_load.add(forward.expert_choices)
        if self.routing_log:
            self.routing_log.write(forward.expert_choices, batch.rows.counts, self.placement.home)
        if self._hook:
            self._hook.observe(batch, [features[index] for index in taps])
        return forward.narrow(hidden)
