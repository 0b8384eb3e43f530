"""The pre-norm decoder that every family describes."""

from typing import Protocol

from torch import Tensor

from paceline.kernels.interface.backend import Matrix
from paceline.worker.model.attention import Attention, Rotary
from paceline.worker.model.batch import Batch
from paceline.worker.model.expert_load import ExpertLoad
from paceline.worker.model.layer import Layer
from paceline.worker.model.load_context import LoadContext
from paceline.worker.model.norm import RmsNorm
from paceline.worker.model.recurrent import GatedDelta

_HEAD = "lm_head.weight"
_PREFIXES = ("model.", "model.language_model.")


class HiddenStateHook(Protocol):
    """A drafter that reads the target's hidden states as each step makes them."""

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        """Whose outputs it wants. The number of layers stands for the final norm."""

    def observe(self, batch: Batch, features: list[Tensor]) -> None:
        """Like the rest of the step, it may be captured in a graph."""

    def allocate_kv(self, blocks: int) -> None: ...


class Decoder:
    def __init__(self, load: LoadContext) -> None:
        config = load.config
        self.config, self.group, self.backend = config, load.group, load.backend
        self.kv_blocks = 0
        self.observer: HiddenStateHook | None = None
        self.expert_load: ExpertLoad | None = None
        self._rotary = Rotary(load)
        prefix = self._load_embedding(load)
        self._head = self._load_head(load, self.group.share(config.vocab_size, self.group.rank))
        recurrent = config.recurrent.layers if config.recurrent else ()
        self._layers = [
            Layer(load, f"{prefix}layers.{index}.", recurrent=index in recurrent)
            for index in range(config.layers)
        ]
        self._norm = RmsNorm(load, f"{prefix}norm.weight")
        self._recurrent = [
            each.mixer for each in self._layers if isinstance(each.mixer, GatedDelta)
        ]

    def whole_head(self, load: LoadContext) -> Matrix:
        """For a drafter, which works on one rank alone."""
        if self.group.size == 1:
            return self._head
        return self._load_head(load, range(self.config.vocab_size))

    def allocate_kv(self, blocks: int) -> None:
        self.kv_blocks = blocks
        for layer in self._layers:
            if isinstance(layer.mixer, Attention):
                layer.mixer.allocate_kv(blocks)
        if self.observer:
            self.observer.allocate_kv(blocks)

    def allocate_states(self, entries: int, max_drafts: int) -> None:
        for layer in self._recurrent:
            layer.allocate(entries, max_drafts)

    def copy_state(self, source: int, target: int) -> None:
        for layer in self._recurrent:
            layer.copy(source, target)

    def __call__(self, batch: Batch) -> Tensor:
        """Every rank computes its share of the vocabulary. Only rank 0 gets the whole."""
        rows = self.group.share_rows(self.forward(batch), batch.outputs.counts)
        part = self.backend.linear(rows, self._head, self.config.logit_scale)
        return self.group.gather_columns(part, self.config.vocab_size)

    def forward(self, batch: Batch) -> Tensor:
        """The final hidden states of this rank's output rows."""
        hidden = self._embed(batch.tokens)
        rotation, shared, wanted = self._rotary(batch.metadata), batch.rows, batch.output_rows
        taps, last = self.observer.tapped_layers if self.observer else (), len(self._layers) - 1
        features, choices = {}, []
        with self.backend.queueing():
            for index, layer in enumerate(self._layers):
                layer.mixer.add_to(hidden, layer.mixer_norm(hidden), rotation, batch.metadata)
                if index == last and wanted is not None and max(taps, default=-1) < last:
                    # The other rows have written their last KV, and nothing else of them is read.
                    self.backend.flush()
                    hidden, shared, wanted = hidden[wanted], batch.outputs, None
                if (chosen := layer.mlp.add_to(hidden, layer.mlp_norm(hidden), shared)) is not None:
                    choices.append(chosen)
                if index in taps:
                    self.backend.flush()
                    features[index] = hidden.clone()
            hidden = features[last + 1] = self._norm(hidden)
        if self.expert_load:
            self.expert_load.add(choices)
        if self.observer:
            self.observer.observe(batch, [features[index] for index in taps])
        return hidden if wanted is None else hidden[wanted]

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.backend.embed(self.embedding, tokens, self.config.embedding_scale)

    def _load_embedding(self, load: LoadContext) -> str:
        """Returns the prefix of the layers' names."""
        config, checkpoint = load.config, load.checkpoint
        self._table = checkpoint.first_of([f"{each}embed_tokens.weight" for each in _PREFIXES])
        self.embedding = checkpoint.matrix({self._table: config.vocab_size}, config.hidden_size)
        if config.tied_head:
            checkpoint.ignore_copy(_HEAD, self._table, (config.vocab_size, config.hidden_size))
        return self._table.removesuffix("embed_tokens.weight")

    def _load_head(self, load: LoadContext, rows: range) -> Matrix:
        config = self.config
        if config.tied_head and len(rows) == config.vocab_size:
            return self.embedding
        shape = config.vocab_size, config.hidden_size
        return load.checkpoint.part(self._table if config.tied_head else _HEAD, shape, rows)
