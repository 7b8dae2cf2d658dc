"""Chooses the form in which each matrix is stored, and packs it for the machine."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import attrs
import numpy as np

from inferloom.arrays import Bytes
from inferloom.backend import Plan
from inferloom.tensor import F32, Tensor
from inferloom_backend_kit import stored_matrices
from inferloom_cpu import _native
from inferloom_cpu._tables import tables_in_files

# Each thread keeps a slice of weights in memory twice, unpacked and packed.
_MOST_PACKING_THREADS = 8

_Result = TypeVar("_Result")


@attrs.frozen
class _Slice:
    """`count` rows of `part`, from `start`, which go to `packed_row` of the numbered `matrix`."""

    matrix: int
    packed_row: int
    part: Tensor
    start: int
    count: int

    def stored(self) -> Bytes:
        return np.ascontiguousarray(self.part.read(self.start, self.start + self.count))


def number_matrices(plan: Plan) -> Mapping[Tensor, tuple[int, Tensor]]:
    """Give each matrix its number in the machine, and the form in which it is stored there."""
    stored = stored_matrices(plan, _native.TYPES, F32)
    in_files = tables_in_files(plan)
    loaded = [tensor for tensor in stored if tensor not in in_files]
    return {tensor: (number, stored[tensor]) for number, tensor in enumerate(loaded)}


def packed_shape(matrix: Tensor) -> tuple[int, int, int]:
    """A stack of experts is packed as one matrix, in which each starts a group of rows."""
    rows = matrix.shape[0] * _expert_pitch(matrix) if len(matrix.shape) == 3 else matrix.row_count
    return _native.TYPES[matrix.type.name], rows, matrix.columns


def offsets(matrices: Sequence[Tensor], instruction_set: str) -> list[int]:
    """The byte at which each packed matrix starts, and then the size of them all."""
    return _native.offsets(instruction_set, [packed_shape(matrix) for matrix in matrices])


def pack_matrices(machine: "_native.Machine", matrices: Sequence[Tensor], threads: int) -> None:
    def pack(piece: _Slice) -> None:
        _native.fill(machine, piece.matrix, piece.packed_row, piece.count, piece.stored())

    for _ in _in_order(pack, _slices(matrices), threads):
        pass


def packed_pieces(
    matrices: Sequence[Tensor], instruction_set: str, threads: int
) -> Iterator[bytes]:
    """The bytes that `pack_matrices` leaves in a machine, a few megabytes at a time."""

    def pack(piece: _Slice) -> tuple[int, bytes]:
        kind, _, columns = packed_shape(matrices[piece.matrix])
        shape = (kind, piece.count, columns)
        return piece.matrix, _native.pack(instruction_set, shape, piece.stored())

    starts = offsets(matrices, instruction_set)
    pieces = _in_order(pack, _slices(matrices), threads)
    for number, group in itertools.groupby(pieces, lambda piece: piece[0]):
        left = starts[number + 1] - starts[number]
        for _, packed in group:
            yield packed[:left]  # the last may have more padding than the matrix
            left = max(0, left - len(packed))
        yield bytes(left)


def _slices(matrices: Sequence[Tensor]) -> Iterator[_Slice]:
    for number, matrix in enumerate(matrices):
        for first_row, part in _parts(matrix):
            for start, stop in part.row_ranges(_native.PADDING):
                yield _Slice(number, first_row + start, part, start, stop - start)


def _in_order(
    pack: Callable[[_Slice], _Result], slices: Iterable[_Slice], threads: int
) -> Iterator[_Result]:
    """Unlike `Executor.map`, it runs only a little ahead of a caller who waits for a disk."""
    threads = min(threads, _MOST_PACKING_THREADS)
    executor = ThreadPoolExecutor(threads, "inferloom-pack")
    running: collections.deque[Future[_Result]] = collections.deque()
    try:
        for piece in slices:
            running.append(executor.submit(pack, piece))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def _expert_pitch(stack: Tensor) -> int:
    return stack.shape[1] + -stack.shape[1] % _native.PADDING


def _parts(tensor: Tensor) -> list[tuple[int, Tensor]]:
    """The matrix, or each expert of a stack, with the packed row at which it starts."""
    if len(tensor.shape) < 3:
        return [(0, tensor)]
    return [(e * _expert_pitch(tensor), tensor.expert(e)) for e in range(tensor.shape[0])]
