"""The ways to run a model over a batch. All give the same bits."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from paceline.kernels.cpu.recording import Recording
from paceline.worker.model.batch import Batch, BatchArrays, HostBatch
from paceline.worker.model.decoder import Decoder

Record = Callable[[Callable[[], Tensor]], Recording]
"""Runs a function once, and keeps what it did."""

MOST_RECORDED_BYTES = 64 << 20
_MOST_SHAPES = 256
_BYTES_FOR_A_HIDDEN_VALUE = 40  # about what one layer's outputs come to


class Passes(Protocol):
    def upload(self, host: HostBatch) -> Batch: ...

    def run(self, host: HostBatch, batch: Batch) -> Tensor:
        """The results for this rank's output rows, which last until the next run.

        The batch must be the last that was uploaded.
        """


class Eager:
    """Python launches every kernel."""

    def __init__(self, model: Decoder) -> None:
        self._model = model

    def upload(self, host: HostBatch) -> Batch:
        return host.upload(self._model.backend)

    def run(self, host: HostBatch, batch: Batch) -> Tensor:
        return self._model.forward(batch)


class _Recorded(NamedTuple):
    inputs: BatchArrays[np.ndarray]  # the memory of `batch`
    batch: Batch
    recording: Recording


class Replays:
    """For a CPU, where padding would cost arithmetic: it records each shape of batch as it is.

    A shape is recorded when it comes a second time. Each rank decides alone, since a replay makes
    the same exchanges as the pass itself.
    """

    def __init__(self, model: Decoder, record: Record) -> None:
        self._model, self._record = model, record
        row_bytes = _BYTES_FOR_A_HIDDEN_VALUE * model.spec.hidden_size * len(model.spec.layers)
        # Beside so many rows' arithmetic, Python's time is too little to save.
        self._most_rows = MOST_RECORDED_BYTES // 2 // row_bytes
        self._shapes: OrderedDict[Hashable, _Recorded | None] = OrderedDict()  # the oldest first
        self.nbytes = 0

    def upload(self, host: HostBatch) -> Batch:
        if recorded := self._shapes.get(shape := _shape_of(host)):
            for own, new in zip(recorded.inputs, host.arrays, strict=True):
                own[: len(new)] = new
            return recorded.batch
        if shape in self._shapes:
            host.arrays = host.arrays._replace(blocks=np.resize(host.arrays.blocks, shape[-1]))
        return host.upload(self._model.backend)

    def run(self, host: HostBatch, batch: Batch) -> Tensor:
        if (shape := _shape_of(host)) not in self._shapes:
            if sum(host.row_counts) <= self._most_rows:
                self._remember(shape, None)
            return self._model.forward(batch)
        self._shapes.move_to_end(shape)
        if recorded := self._shapes[shape]:
            return recorded.recording.replay()
        recording = self._record(lambda: self._model.forward(batch))
        self.nbytes += recording.nbytes
        self._remember(shape, _Recorded(host.arrays, batch, recording))
        return recording.result

    def _remember(self, shape: Hashable, recorded: _Recorded | None) -> None:
        self._shapes[shape] = recorded
        while len(self._shapes) > _MOST_SHAPES or self.nbytes > MOST_RECORDED_BYTES:
            _, oldest = self._shapes.popitem(last=False)
            self.nbytes -= oldest.recording.nbytes if oldest else 0


def _shape_of(host: HostBatch) -> tuple[int, ...]:
    """It ends with the room for block tables, which doubles as they grow."""
    spans, room = len(host.arrays.table_starts), 1 << (len(host.arrays.blocks) - 1).bit_length()
    return *host.row_counts, *host.output_counts, spans, room
