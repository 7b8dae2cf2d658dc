"""Products with weights of any type, which NumPy can only take as float32."""

import numpy as np

from inferloom.arrays import Floats, Ints
from inferloom.tensor import Tensor

FLOAT_COPY_BYTES = 2 << 30


class Matrices:
    """Keeps float32 copies of the matrices that it meets first, up to `FLOAT_COPY_BYTES`.

    The others are dequantized anew at every use, a few megabytes at a time. Every step reads all
    matrices in the same order, so evicting the least recently used would miss every time.
    """

    def __init__(self, *, keeps_copies: bool = True) -> None:
        self._copies: dict[Tensor, Floats] = {}
        self._experts: dict[tuple[Tensor, int], Tensor] = {}
        self._free_bytes = FLOAT_COPY_BYTES if keeps_copies else 0

    def expert(self, stack: Tensor, index: int) -> Tensor:
        """The same view each time, so that its copy is found again."""
        return self._experts.setdefault((stack, index), stack.expert(index))

    def multiply(self, x: Floats, weight: Tensor) -> Floats:
        """Return `x @ weight.T`."""
        if (copy := self._copy(weight)) is not None:
            return x @ copy.T
        product = np.empty((len(x), weight.row_count), np.float32)
        if len(x):
            for start, stop in weight.row_ranges():
                product[:, start:stop] = x @ weight.floats(start, stop).T
        return product

    def lookup(self, table: Tensor, ids: Ints) -> Floats:
        if table in self._copies:
            return self._copies[table][ids]
        distinct, inverse = np.unique(ids, return_inverse=True)
        # Reading a row at a time keeps a table that is converted on the fly cheap.
        stored = np.concatenate([table.read(row, row + 1).copy() for row in distinct.tolist()])
        return table.type.dequantize(stored)[inverse]

    def clear(self) -> None:
        self._copies.clear()
        self._experts.clear()

    def _copy(self, weight: Tensor) -> Floats | None:
        size = 4 * weight.row_count * weight.columns
        if weight not in self._copies and size <= self._free_bytes:
            copy = np.empty((weight.row_count, weight.columns), np.float32)
            for start, stop in weight.row_ranges():
                copy[start:stop] = weight.floats(start, stop)
            self._copies[weight] = copy
            self._free_bytes -= size
        return self._copies.get(weight)
