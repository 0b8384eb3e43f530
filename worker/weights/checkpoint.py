"""Makes a backend's matrices from a checkpoint's tensors, whatever their format."""

import logging
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor

from paceline.common.errors import StartupError
from paceline.kernels.interface.backend import Backend, Matrix
from paceline.kernels.interface.formats import FP32, Gate, WeightFormat
from paceline.kernels.interface.weights import Weights, dequantize
from paceline.worker.weights.readers.reader import Reader, Wanted
from paceline.worker.weights.tensors import TensorFiles

logger = logging.getLogger(__name__)


def join(
    parts: Mapping[str, Weights], how: Callable[[list[Tensor]], Tensor] = torch.cat
) -> Weights:
    """The keys name the parts in an error."""
    scaled = {name: part for name, part in parts.items() if part.format.group}
    if len(parts) == 1 and how is torch.cat:
        return next(iter(parts.values()))
    if not scaled:
        return Weights.of_floats(how([part.values for part in parts.values()]))
    name, first = next(iter(scaled.items()))
    for other, part in parts.items():
        if part.format != first.format:
            kind = first.format.name.upper()
            raise StartupError(
                f"tensor {name} is {kind} and {other} is not, but they form one matrix"
            )
    return Weights.joined(list(parts.values()), how, _joined_order(parts, how is torch.stack))


def _joined_order(parts: Mapping[str, Weights], stacked: bool) -> Tensor | None:
    """Each matrix of a stack has an order of its own, but the rows of one matrix must agree."""
    if all(part.order is None for part in parts.values()):
        return None
    orders = {
        name: torch.arange(part.shape[2], dtype=torch.int32) if part.order is None else part.order
        for name, part in parts.items()
    }
    if stacked:
        return torch.stack(list(orders.values()))
    name, first = next(iter(orders.items()))
    for other, order in orders.items():
        if not order.equal(first):
            raise StartupError(f"{name} and {other} differ in g_idx, but they form one matrix")
    return first


class Checkpoint:
    """What layers load their weights from."""

    def __init__(
        self, tensors: TensorFiles, reader: Reader, rounding: WeightFormat | None, backend: Backend
    ) -> None:
        """Matrices that are stored as floats are held in `rounding`, if there is one."""
        self._rounds_all = False
        self.tensors, self._reader = tensors, reader
        self._rounding, self._backend = rounding, backend
        self._narrowed = False
        self.weight_bytes = 0

    def all_in(self, rounding: WeightFormat) -> "Checkpoint":
        """The same tensors again, of which the quantised ones are rounded too."""
        again = Checkpoint(self.tensors, self._reader, rounding, self._backend)
        again._rounds_all = True
        return again

    def first_of(self, names: Sequence[str]) -> str:
        """Of a tensor's possible names, the one that it has here."""
        return next(filter(self.has, names), names[0])

    def has(self, name: str) -> bool:
        """In 16 bits, or under the name that some format gives its codes."""
        packed = f"{name}_packed", f"{name}_blocks", f"{name.removesuffix('weight')}qweight"
        return any(each in self.tensors for each in (name, *packed))

    def vector(self, name: str, *shape: int) -> Tensor:
        """Small weights, which stay in fp32."""
        vector = self.tensors.read(name, shape).to(self._backend.device, torch.float32, copy=True)
        self.weight_bytes += vector.nbytes
        return vector

    def bias(self, name: str, *shape: int) -> Tensor:
        """For `pack`."""
        return self.tensors.read(name, shape).float()

    def read(self, name: str, shape: tuple[int, ...], keep: range | None = None) -> Weights:
        """With `keep`, some matrices of a stack or rows of a matrix. The rest is never touched."""
        kept = slice(None) if keep is None else slice(keep.start, keep.stop)
        return self._reader(Wanted(self.tensors, name, shape, kept))

    def matrix(self, parts: dict[str, int], inputs: int, gate: Gate | None = None) -> Matrix:
        """Joins the named tensors, each with its number of outputs, into one matrix."""
        return self.pack(join(self.parts(parts, inputs)), gate)

    def matrices(self, parts: dict[str, int], inputs: int) -> list[Matrix]:
        """Like `matrix`, but cut wherever tensors with and without scales meet."""
        runs = groupby(self.parts(parts, inputs).items(), lambda part: part[1].format.group)
        return [self.pack(join(dict(run))) for _, run in runs]

    def unrounded(self, weights: Weights, bias: Tensor | None = None) -> Matrix:
        """For a small matrix in which an error costs much, as when it changes a row's experts."""
        return self._pack_as_it_is(weights, None, bias)

    def share(
        self, name: str, shape: tuple[int, ...], keep: range, gate: Gate | None = None
    ) -> Matrix:
        return self.pack(self.read(name, shape, keep), gate)

    def stack(
        self, patterns: Sequence[str], shape: tuple[int, ...], keep: range, gate: Gate | None = None
    ) -> Matrix:
        """Like `share`, for matrices stored one by one. The others' own ranks check them."""
        kept = {}
        for index in range(shape[0]):
            names = [pattern.format(index) for pattern in patterns]
            if index in keep:
                kept[names[0]] = join({name: self.read(name, shape[1:]) for name in names})
            else:
                self.tensors.set_aside_modules(name.removesuffix(".weight") for name in names)
        return self.pack(join(kept, torch.stack), gate)

    def parts(self, outputs: dict[str, int], inputs: int) -> dict[str, Weights]:
        """For a layer that must rearrange them before it joins and packs them."""
        return {name: self.read(name, (rows, inputs)) for name, rows in outputs.items()}

    def pack(
        self, weights: Weights, gate: Gate | None = None, bias: Tensor | None = None
    ) -> Matrix:
        if self._rounds_all and weights.format.group:
            weights = Weights.of_floats(dequantize(weights).bfloat16())
        if self._rounding and not weights.format.group:
            if self._rounding.bits == 4 and weights.shape[2] % 2:
                raise StartupError(f"4 bits need an even number of inputs, not {weights.shape[2]}")
            weights = self._backend.quantize(weights.values, self._rounding)
        return self._pack_as_it_is(weights, gate, bias)

    def ignore_copy(self, name: str, original: str, shape: tuple[int, ...]) -> None:
        read = self.tensors.read
        if name in self.tensors and not read(name, shape).equal(read(original, shape)):
            raise StartupError(f"config.json ties {name} to {original}, but the two differ")

    def finish(self, set_aside: tuple[str, ...] = ()) -> None:
        """Refuses a checkpoint that has unread tensors, but for those with these prefixes."""
        self.tensors.finish(set_aside)
        if self._narrowed:
            logger.warning("the checkpoint's fp32 weights were rounded to bf16")
            self._narrowed = False

    def _pack_as_it_is(self, weights: Weights, gate: Gate | None, bias: Tensor | None) -> Matrix:
        if weights.format == FP32:
            weights, self._narrowed = Weights.of_floats(weights.values.bfloat16()), True
        matrix = self._backend.pack(weights, gate, bias)
        self.weight_bytes += matrix.nbytes
        return matrix
