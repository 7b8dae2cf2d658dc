"""A checkpoint whose matrices can be replaced after its graph has been built."""

from collections.abc import Mapping

import attrs

from inferloom import Checkpoint, Tensor
from inferloom.arrays import Bytes
from inferloom.tensor import TracedRead


@attrs.define(eq=False)
class Matrix:
    """Serves as a tensor's `read`, so every view that an architecture makes follows `current`."""

    source: Tensor
    """The weights before rounding."""

    current: Tensor
    """What is read now. A replacement must have the same type."""

    def __call__(self, start: int, stop: int) -> Bytes:
        return self.current.read(start, stop)


def with_late_weights(
    source: Checkpoint, tensors: Mapping[str, Tensor]
) -> tuple[Checkpoint, dict[str, Matrix]]:
    """`tensors` give each matrix its first `current`."""
    matrices = {
        name: Matrix(source.tensors[name], tensor)
        for name, tensor in tensors.items()
        if tensor.row_count > 1
    }
    late = {name: attrs.evolve(each.current, read=each) for name, each in matrices.items()}
    return source.with_tensors({**tensors, **late}), matrices


def matrices_behind(view: Tensor) -> list[Matrix]:
    read = view.read
    if isinstance(read, Matrix):
        return [read]
    inputs = read.inputs if isinstance(read, TracedRead) else ()
    return [found for each in inputs if isinstance(each, Tensor) for found in matrices_behind(each)]


def has_columns_of(view: Tensor, matrix: Matrix) -> bool:
    """Blocks cannot be taken apart, so a view that keeps their type keeps the columns too."""
    return (view.type, view.columns) == (matrix.current.type, matrix.current.columns)
