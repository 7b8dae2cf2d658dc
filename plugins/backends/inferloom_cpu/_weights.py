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


def pack_matrices(machine: "_native.Machine", matrices: Sequence[Tensor], threads: int) -> None:
    def pack(number: int, start: int, stop: int) -> None:
        rows = np.ascontiguousarray(matrices[number].read(start, stop))
        _native.fill(machine, number, start, stop - start, rows)

    slices = [
        (number, *rows)
        for number, matrix in enumerate(matrices)
        for rows in matrix.row_ranges(_native.PADDING)
    ]
    executor = ThreadPoolExecutor(min(threads, _MOST_PACKING_THREADS), "inferloom-pack")
    try:
        for packed in [executor.submit(pack, *piece) for piece in slices]:
            packed.result()
    finally:
        executor.shutdown(cancel_futures=True)
