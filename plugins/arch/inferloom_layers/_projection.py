"""Products with some of a matrix's rows.

Splitting the matrix at load costs nothing in a step, whereas splitting its product copies it.
"""

import attrs
import numpy as np
from numpy.typing import NDArray

from inferloom import Checkpoint, Graph, Tensor, Value, Weights
from inferloom.errors import ModelFileError

Rows = NDArray[np.intp]


@attrs.frozen(kw_only=True)
class Projection:
    """A matrix with its bias and its scale."""

    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None

    @classmethod
    def read(cls, w: Weights, rows: int) -> "Projection":
        bias = w.bias and expect_shape(w.bias, rows)
        return cls(weight=expect_rows(w.weight, rows), bias=bias, scale=w.scale)

    def split(self, sizes: list[int], *, groups: int = 1) -> list["Projection"]:
        """Take apart a matrix that holds, for each of `groups`, rows of these sizes in turn."""
        return [
            attrs.evolve(
                self,
                weight=select_rows(self.weight, rows),
                bias=self.bias and select_rows(self.bias, rows),
            )
            for rows in split_rows(sizes, groups)
        ]

    def shifted(self, shift: Tensor) -> "Projection":
        """Add a constant row to the product, as part of the bias."""
        values = expect_shape(shift, self.weight.row_count).to_numpy()
        if self.bias is not None:
            values += self.bias.to_numpy()
        return attrs.evolve(self, bias=Tensor.from_array(shift.name, values))

    def __call__(self, g: Graph, x: Value) -> Value:
        tensors = {name: t for name, t in attrs.asdict(self, recurse=False).items() if t}
        place = Weights(Checkpoint(source=self.weight.name, metadata={}, tensors=tensors))
        return g.linear(x, place)


def split_rows(sizes: list[int], groups: int = 1) -> list[Rows]:
    """The rows of each part, where each of `groups` holds parts of these sizes in turn."""
    rows = np.arange(groups * sum(sizes)).reshape(groups, -1)
    return [part.ravel() for part in np.split(rows, np.cumsum(sizes)[:-1], axis=1)]


def select_rows(tensor: Tensor, rows: Rows) -> Tensor:
    """Consecutive rows are a slice, which is read without a copy."""
    if (np.diff(rows) == 1).all():
        return tensor.slice_rows(int(rows[0]), int(rows[-1]) + 1)
    return tensor.take_rows(rows)


def expect_rows(tensor: Tensor, rows: int) -> Tensor:
    return expect_shape(tensor, rows, tensor.columns)


def expect_shape(tensor: Tensor, *shape: int) -> Tensor:
    if tensor.shape != shape:
        raise ModelFileError(
            f"{tensor.name} has shape {list(tensor.shape)}, but the model's settings call for "
            f"{list(shape)}."
        )
    return tensor
