"""Chooses the form in which each matrix is stored, and packs it into the machine."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from inferloom.backend import Plan
from inferloom.tensor import F32, Tensor
from inferloom_backend_kit import stored_matrices
from inferloom_cpu import _native

# Each thread keeps a slice of weights in memory twice, unpacked and packed.
_MOST_PACKING_THREADS = 8


def number_matrices(plan: Plan) -> Mapping[Tensor, tuple[int, Tensor]]:
    """Give each matrix its number in the machine, and the form in which it is stored there."""
    stored = stored_matrices(plan, _native.TYPES, F32)
    return {tensor: (number, stored[tensor]) for number, tensor in enumerate(stored)}


def packed_rows(tensor: Tensor) -> int:
    """A stack of experts is packed as one matrix, in which each starts a group of rows."""
    return tensor.shape[0] * _expert_pitch(tensor) if len(tensor.shape) == 3 else tensor.row_count


def pack_matrices(machine: "_native.Machine", matrices: Sequence[Tensor], threads: int) -> None:
    def pack(number: int, first_row: int, part: Tensor, start: int, stop: int) -> None:
        rows = np.ascontiguousarray(part.read(start, stop))
        _native.fill(machine, number, first_row + start, stop - start, rows)

    slices = [
        (number, first_row, part, *rows)
        for number, matrix in enumerate(matrices)
        for first_row, part in _parts(matrix)
        for rows in part.row_ranges(_native.PADDING)
    ]
    executor = ThreadPoolExecutor(min(threads, _MOST_PACKING_THREADS), "inferloom-pack")
    try:
        for packed in [executor.submit(pack, *piece) for piece in slices]:
            packed.result()
    finally:
        executor.shutdown(cancel_futures=True)


def _expert_pitch(stack: Tensor) -> int:
    return stack.shape[1] + -stack.shape[1] % _native.PADDING


def _parts(tensor: Tensor) -> list[tuple[int, Tensor]]:
    """The matrix, or each expert of a stack, with the packed row at which it starts."""
    if len(tensor.shape) < 3:
        return [(0, tensor)]
    return [(e * _expert_pitch(tensor), tensor.expert(e)) for e in range(tensor.shape[0])]
