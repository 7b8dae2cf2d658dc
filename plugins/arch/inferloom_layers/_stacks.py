"""Lazy views of stacks of experts, `[experts, out, in]`. A read touches only its own matrices."""

from collections.abc import Callable

import attrs
import numpy as np

from inferloom import Tensor
from inferloom.arrays import Bytes
from inferloom.errors import ModelFileError
from inferloom.tensor import TracedRead


def stacked(name: str, count: int, matrix_at: Callable[[int], Tensor], *inputs: object) -> Tensor:
    """View `count` matrices of one shape and type as a stack. Vectors become a matrix.

    `inputs` are all that decides the matrices, as for a `TracedRead`.
    """
    first = matrix_at(0)
    rows = first.row_count

    def read(start: int, stop: int) -> Bytes:
        parts = [
            matrix_at(index).read(max(start - index * rows, 0), min(stop - index * rows, rows))
            for index in range(start // rows, -(-stop // rows))
        ]
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([np.empty((0, first.row_bytes), np.uint8), *parts])

    shape = (count, *first.shape)
    return Tensor(name=name, shape=shape, type=first.type, read=TracedRead(read, inputs))


def transposed(stack: Tensor) -> Tensor:
    return stacked(
        stack.name, stack.shape[0], lambda index: stack.expert(index).transposed(), stack, "T"
    )


def split_gate_and_up(fused: Tensor, *, alternating: bool = False) -> dict[str, Tensor]:
    """Take `ffn_gate_up_exps`, its bias or its scale apart, under the names of the two parts.

    Each expert's gate has the first half of its outputs, or if `alternating` the even ones.
    """
    names = [fused.name.replace("gate_up", part) for part in ("gate", "up")]
    if fused.name.endswith(".scale"):
        return {name: attrs.evolve(fused, name=name) for name in names}
    is_bias = fused.name.endswith(".bias")
    if len(fused.shape) != (2 if is_bias else 3) or fused.shape[1] % 2:
        raise ModelFileError(
            f"{fused.name} has shape {list(fused.shape)}, which cannot hold two equal parts for "
            "each expert."
        )
    size = fused.shape[1] // 2

    def part(name: str, which: int) -> Tensor:
        outputs = np.arange(which, 2 * size, 2) if alternating else np.arange(size) + which * size
        if is_bias:
            return Tensor.from_array(name, fused.to_numpy()[:, outputs])
        return stacked(
            name,
            fused.shape[0],
            lambda index: fused.expert(index).take_rows(outputs),
            fused,
            outputs,
        )

    return {name: part(name, which) for which, name in enumerate(names)}
