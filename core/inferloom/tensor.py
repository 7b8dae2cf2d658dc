"""Weights as lazy views: nothing is read, reordered or quantized until rows are asked for."""

import math
from collections.abc import Callable, Iterator

import attrs
import numpy as np
from numpy.typing import ArrayLike

from inferloom.arrays import Bytes, Floats

__all__ = ["F32", "Tensor", "TracedRead", "WeightType"]

_ELEMENTS_PER_SLICE = 1 << 21


@attrs.frozen(kw_only=True)
class WeightType:
    """How a row of weights is stored: as blocks of `block_size` values in `block_bytes` bytes.

    `dequantize` turns uint8 `[rows, row bytes]` into float32 `[rows, columns]`, and `quantize`,
    where the type can be written, does the reverse.
    """

    name: str
    block_size: int
    block_bytes: int
    dequantize: Callable[[Bytes], Floats] = attrs.field(repr=False, eq=False)
    quantize: Callable[[Floats], Bytes] | None = attrs.field(default=None, repr=False, eq=False)
    gguf_id: int | None = None

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes


F32 = WeightType(
    name="F32",
    block_size=1,
    block_bytes=4,
    dequantize=lambda raw: np.require(raw.view(np.float32), requirements="A"),
    quantize=lambda values: np.ascontiguousarray(values, np.float32).view(np.uint8),
    gguf_id=0,
)


@attrs.frozen(eq=False)
class TracedRead:
    """A tensor's `read`, with all that its bytes depend on: tensors, arrays, numbers and strings.

    A packed copy of such a tensor is known to be current without reading the tensor again.
    """

    read: Callable[[int, int], Bytes]
    inputs: tuple[object, ...]

    def __call__(self, start: int, stop: int) -> Bytes:
        return self.read(start, stop)


@attrs.frozen(kw_only=True, eq=False)
class Tensor:
    """A stored tensor, shaped as in PyTorch: a matrix is `[out, in]` and a vector is one row.

    The rows of a stack of experts, `[experts, out, in]`, are those of one matrix after another.
    `read(start, stop)` returns those rows as stored: uint8 `[stop - start, row_bytes]`, possibly
    read-only and unaligned. Mapped pages leave the process when that array is dropped. Tensors
    compare by identity, so a backend that keys on them loads a tied matrix once.
    """

    name: str
    shape: tuple[int, ...]
    type: WeightType
    read: Callable[[int, int], Bytes] = attrs.field(repr=False)

    @classmethod
    def from_array(cls, name: str, values: ArrayLike) -> "Tensor":
        array = np.ascontiguousarray(values, np.float32)
        raw = array.reshape(-1, array.shape[-1]).view(np.uint8)
        return cls(name=name, shape=array.shape, type=F32, read=lambda start, stop: raw[start:stop])

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def row_bytes(self) -> int:
        return self.type.row_bytes(self.columns)

    @property
    def nbytes(self) -> int:
        return self.row_count * self.row_bytes

    def row_ranges(self, multiple: int = 1) -> Iterator[tuple[int, int]]:
        """Cut the rows into ranges of a few megabytes that start at multiples of `multiple`."""
        step = max(1, _ELEMENTS_PER_SLICE // self.columns // multiple) * multiple
        for start in range(0, self.row_count, step):
            yield start, min(start + step, self.row_count)

    def floats(self, start: int, stop: int) -> Floats:
        """Dequantize a range of rows."""
        return self.type.dequantize(self.read(start, stop))

    def to_numpy(self) -> Floats:
        """Dequantize the whole tensor into an array of its own."""
        return np.array(self.floats(0, self.row_count)).reshape(self.shape)

    def slice_rows(self, first: int, last: int) -> "Tensor":
        """View rows `first` up to `last` of a matrix, or those elements of a vector."""
        if len(self.shape) == 1:
            return Tensor.from_array(self.name, self.to_numpy()[first:last])
        return attrs.evolve(
            self,
            shape=(last - first, self.columns),
            read=TracedRead(
                lambda start, stop: self.read(first + start, first + stop), (self, first)
            ),
        )

    def expert(self, index: int) -> "Tensor":
        """View one matrix of a stack `[experts, out, in]`."""
        rows = self.shape[-2]
        return self.slice_rows(index * rows, (index + 1) * rows)

    def take_rows(self, order: ArrayLike) -> "Tensor":
        """View a matrix whose row `i` is this one's row `order[i]`; likewise for a vector."""
        rows = np.asarray(order)
        if len(self.shape) == 1:
            return Tensor.from_array(self.name, self.to_numpy()[rows])

        def read(start: int, stop: int) -> Bytes:
            wanted = rows[start:stop]
            lowest = int(wanted.min())
            taken: Bytes = self.read(lowest, int(wanted.max()) + 1)[wanted - lowest]
            return taken

        return attrs.evolve(
            self, shape=(len(rows), self.columns), read=TracedRead(read, (self, rows))
        )

    def transposed(self) -> "Tensor":
        """View the transpose of a matrix. A block-quantized one comes back as float32."""
        if self.type.block_size > 1:
            return self.converted(F32).transposed()
        element = np.dtype(f"u{self.type.block_bytes}")

        def read(start: int, stop: int) -> Bytes:
            stored = self.read(0, self.row_count).view(element)
            return np.ascontiguousarray(stored[:, start:stop].T).view(np.uint8)

        return attrs.evolve(
            self, shape=(self.columns, self.row_count), read=TracedRead(read, (self,))
        )

    def converted(self, weight_type: WeightType) -> "Tensor":
        """View the same values stored as another type."""
        if weight_type == self.type:
            return self
        quantize = weight_type.quantize
        if quantize is None or self.columns % weight_type.block_size:
            raise ValueError(f"{self.name} {self.shape} cannot be stored as {weight_type.name}")
        read = TracedRead(lambda start, stop: quantize(self.floats(start, stop)), (self,))
        return attrs.evolve(self, type=weight_type, read=read)
