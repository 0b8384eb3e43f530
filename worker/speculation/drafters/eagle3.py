"""EAGLE-3: a layer or two that read a mix of several of the target's layers."""

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Norm
from paceline.worker.model.batch import Batch
from paceline.worker.model.decoder import Decoder
from paceline.worker.model.forward_pass import ForwardPass
from paceline.worker.model.layer import Layer
from paceline.worker.model.load_context import LoadContext
from paceline.worker.model.norm import load_norm
from paceline.worker.model.residual import Residual
from paceline.worker.runtime.drafter_passes import DrafterPasses
from paceline.worker.spec.drafters.eagle3 import Eagle3Spec
from paceline.worker.speculation.drafters.stepwise import OnHiddenStates
from paceline.worker.speculation.drafters.vocabulary import DraftVocabulary

_ORIGINAL = "midlayer."  # the original layout's name for the first layer
_LARGEST_HALF = torch.finfo(torch.float16).max


class Eagle3(OnHiddenStates):
    """The mix is made as the target runs, since it is a third the size of what it mixes."""

    def __init__(self, load: LoadContext, spec: Eagle3Spec, target: Decoder) -> None:
        self.tapped_layers, self._settings = spec.tapped_layers, spec.settings
        self._backend, self._pool = load.backend, load.caches.hidden(spec.hidden_states)
        self._vocabulary = DraftVocabulary(load, spec.settings.head_outputs, target)
        self._load_mix(load, target.spec.hidden_size)
        prefixes = [f"layers.{index}." for index in range(len(spec.model.layers))]
        if load.checkpoint.has(f"{_ORIGINAL}hidden_norm.weight"):
            prefixes[0] = _ORIGINAL
        self._first, *self._rest = (
            Layer(load, *each) for each in zip(spec.model.layers, prefixes, strict=True)
        )
        self._hidden_norm = load_norm(load, f"{prefixes[0]}hidden_norm.weight")
        self._norm = load_norm(load, "norm.weight")
        self.passes = DrafterPasses(
            load.backend, self._forward, carried_size=spec.model.hidden_size
        )

    def observe(self, batch: Batch, features: list[Tensor]) -> None:
        backend = self._backend
        if self._each_norm:
            features = list(map(backend.rms_norm, features, self._each_norm))
        joined = torch.cat(features, 1)
        if self._joined_norm:
            joined = backend.rms_norm(joined, self._joined_norm)
        self._keep(batch, backend.linear(joined, self._mix).clamp_(-_LARGEST_HALF, _LARGEST_HALF))

    def _load_mix(self, load: LoadContext, size: int) -> None:
        def norm(name: str, size: int) -> Norm:
            return Norm(load.checkpoint.vector(f"{name}.weight", size), load.model.norm_epsilon)

        settings, count = self._settings, len(self.tapped_layers)
        self._each_norm = [norm(f"fc_norm.{i}", size) for i in range(count * settings.fc_norm)]
        self._joined_norm = norm("input_norm", count * size) if settings.norm_before_fc else None
        self._mix = load.checkpoint.matrix({"fc.weight": load.model.hidden_size}, count * size)

    def _forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        assert previous is not None
        backend, forward = self._backend, ForwardPass(batch)
        vocabulary = self._vocabulary
        tokens = backend.embed(vocabulary.embedding, batch.tokens, vocabulary.embedding_scale)
        normed = backend.rms_norm(previous, self._hidden_norm)
        joined = torch.cat([backend.rms_norm(tokens, self._first.mixer_norm), normed], 1)
        start = normed if self._settings.norm_before_residual else previous
        residual = Residual(backend, start.to(torch.float32, copy=True))
        self._first.forward_from(joined, residual, forward, last=not self._rest)
        for layer in self._rest:
            layer.forward(residual, forward, last=layer is self._rest[-1])
        return residual.normed(self._norm) if self._settings.norm_output else residual.values()

    def _logits(self, hidden: Tensor) -> Tensor:
        if not self._settings.norm_output:
            hidden = self._backend.rms_norm(hidden, self._norm)
        return self._vocabulary.of_target(self._backend.linear(hidden, self._vocabulary.head))
