"""The pre-norm decoder that every family describes."""

from typing import Protocol

from torch import Tensor

from paceline.kernels.interface.backend import Matrix
from paceline.worker.layers.batch import Batch
from paceline.worker.layers.forward_pass import ForwardPass, Residual
from paceline.worker.layers.layer import Layer, SandwichLayer
from paceline.worker.layers.load_context import LoadContext, load_norm
from paceline.worker.model.routed_experts import ExpertLoad, RoutingLog

_HEADS = ("lm_head.weight", "language_model.lm_head.weight")
_PREFIXES = ("model.", "model.language_model.", "language_model.model.")


class HiddenStateHook(Protocol):
    """A drafter that reads the target's hidden states as each step makes them."""

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        """Whose outputs it wants. -1 is the embedding, and the number of layers the final norm."""

    def observe(self, batch: Batch, features: list[Tensor]) -> None:
        """Like the rest of the step, it may be captured in a graph."""


class Decoder:
    """One rank's share of a model, with its caches."""

    def __init__(self, load: LoadContext, embedding: Matrix | None = None) -> None:
        """It loads an embedding of its own, unless it is lent one."""
        self._lent = embedding
        self.spec, self.backend, self.caches = load.model, load.backend, load.caches
        self.dispatcher, self.placement = load.dispatcher, load.dispatcher.placement
        self.hook: HiddenStateHook | None = None
        self.expert_load: ExpertLoad | None = None
        self.routing_log: RoutingLog | None = None
        self.routes_every_row = False  # even in the last layer; the same on every rank
        prefix = self._load_embedding(load)
        self._head = self._load_head(load, self.placement.own(self.spec.vocab_size))
        self._layers = [
            (SandwichLayer if layer.norms == "sandwich" else Layer)(
                load, layer, f"{prefix}layers.{index}."
            )
            for index, layer in enumerate(self.spec.layers)
        ]
        self._norm = load_norm(load, f"{prefix}norm.weight")
        self._load = load

    def whole_head(self) -> Matrix:
        """For a drafter, which works on one rank alone."""
        if self.placement.ranks == 1:
            return self._head
        return self._load_head(self._load, range(self.spec.vocab_size))

    def logits(self, hidden: Tensor, counts: list[int]) -> Tensor:
        """Every rank computes its share of the vocabulary. Only rank 0 gets the whole."""
        rows = self.dispatcher.dispatch(hidden, counts)
        return self.dispatcher.gather_columns(self.project(rows, self._head), self.spec.vocab_size)

    def project(self, hidden: Tensor, head: Matrix) -> Tensor:
        logits = self.backend.linear(hidden, head, self.spec.logit_scale)
        if self.spec.logit_cap:
            self.backend.soft_cap(logits, self.spec.logit_cap)
        return logits

    def forward(self, batch: Batch) -> Tensor:
        """The final hidden states of this rank's output rows."""
        residual, forward = Residual(self.backend, self._embed(batch.tokens)), ForwardPass(batch)
        taps, last = self.hook.tapped_layers if self.hook else (), len(self._layers) - 1
        may_narrow, features = max(taps, default=-1) < last and not self.routes_every_row, {}
        if -1 in taps:
            features[-1] = residual.values().clone()
        with self.backend.queueing():
            for index, layer in enumerate(self._layers):
                layer.forward(residual, forward, last=may_narrow and index == last)
                if index in taps:
                    features[index] = residual.values().clone()
            hidden = features[last + 1] = residual.normed(self._norm)
        if self.expert_load:
            self.expert_load.add(forward.expert_choices)
        if self.routing_log:
            self.routing_log.write(forward.expert_choices)
        if self.hook:
            self.hook.observe(batch, [features[index] for index in taps])
        return forward.narrow(hidden)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.backend.embed(self.embedding, tokens, self.spec.embedding_scale)

    def _load_embedding(self, load: LoadContext) -> str:
        """Returns the prefix of the layers' names."""
        spec, checkpoint = self.spec, load.checkpoint
        self._table = checkpoint.first_of([f"{each}embed_tokens.weight" for each in _PREFIXES])
        self.embedding = self._lent or checkpoint.matrix(
            {self._table: spec.vocab_size}, spec.hidden_size
        )
        if spec.tied_head:
            checkpoint.ignore_copy(_HEADS[0], self._table, (spec.vocab_size, spec.hidden_size))
        return self._table.removesuffix("embed_tokens.weight")

    def _load_head(self, load: LoadContext, rows: range) -> Matrix:
        spec = self.spec
        if spec.tied_head and len(rows) == spec.vocab_size and not self._lent:
            return self.embedding
        shape = spec.vocab_size, spec.hidden_size
        name = self._table if spec.tied_head else load.checkpoint.first_of(_HEADS)
        return load.checkpoint.share(name, shape, rows)
