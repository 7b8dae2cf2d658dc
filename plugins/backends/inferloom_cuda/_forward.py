"""Binds a routine's kernels to the addresses that they have in steps of one shape."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from inferloom.arrays import Floats
from inferloom.backend import Batch, Readout
from inferloom_cuda._buffers import FLOAT_BYTES, Buffer, View, Workspace
from inferloom_cuda._device import NULL, WARP, Address, Device, divide_up, round_up
from inferloom_cuda._inputs import BatchArray
from inferloom_cuda._shares import Sharing
from inferloom_cuda._sources import Module

MOST_OWN_ROWS = 128
"""Up to this many rows take our own products, which a graph can capture; more take cuBLAS."""

NO_VIEW = (NULL, 0)

_ELEMENTS_PER_BLOCK = 256
_MOST_THREADS = 1024
_COUNTER_BYTES = 4


class Shape(NamedTuple):
    """All of a batch that decides its launches. The rest reaches them through device memory."""

    rows: int
    output_rows: int = 0
    is_decode: bool = False
    """Whether each sequence has one row."""
    readout: Readout = Readout.VALUES
    top_k: int = 0

    @classmethod
    def of(cls, batch: Batch) -> "Shape":
        rows = len(batch.tokens)
        is_decode = len(batch.starts) == rows + 1
        return cls(rows, len(batch.output_rows), is_decode, batch.readout, batch.top_k)


class Work(NamedTuple):
    """What a profile says of a launch."""

    name: str
    weight_bytes: int = 0
    operations: int = 0


class Launch(NamedTuple):
    run: Callable[[], None]
    work: Work


class Struct(tuple[Any, ...]):
    """An argument that is passed by value. Views and tuples in it are structs of their own."""


class ForwardPass:
    """Records launches, and runs none. They hold until the workspace moves."""

    def __init__(
        self,
        device: Device,
        workspace: Workspace,
        shape: Shape,
        bytes_per_row: Mapping[bool, int],
        inputs: Mapping[Hashable, Address],
    ):
        self.device = device
        self.workspace = workspace
        self.shape = shape
        self.launches: list[Launch] = []
        self._inputs = inputs
        self._row_counts = {False: shape.rows, True: shape.output_rows}
        sizes = {kind: count * bytes_per_row[kind] for kind, count in self._row_counts.items()}
        values = workspace.area("the values of a step", sum(sizes.values()))
        self._arenas = {False: values, True: values + sizes[False]}

    def rows(self, of: View | Buffer) -> int:
        return self._row_counts[(of.buffer if isinstance(of, View) else of).selected]

    def address(self, of: View | Buffer) -> Address:
        if isinstance(of, View):
            return self.address(of.buffer) + FLOAT_BYTES * of.first_column
        return self._arenas[of.selected] + of.offset_per_row * self.rows(of)

    def counters(self, count: int) -> Address:
        """For arrival.cuh. They are zero between launches."""
        return self.workspace.area("counters", count * _COUNTER_BYTES, zeroed=True)

    def call(self, run: Callable[[], None], work: Work) -> None:
        self.launches.append(Launch(run, work))

    def launch(
        self,
        module: Module,
        kernel: str,
        grid: tuple[int, ...],
        threads: int,
        *arguments: Any,
        work: Work | None = None,
    ) -> None:
        """A view is passed as its address and stride, and a plain tuple as its members."""
        run = self.device.bind(module, kernel, grid, threads, list(self._flattened(arguments)))
        self.call(run, work or Work(kernel))

    def launch_elementwise(
        self,
        module: Module,
        kernel: str,
        rows: int,
        width: int,
        *arguments: Any,
        work: Work | None = None,
    ) -> None:
        """Launch a thread for each element. The kernel's first argument is `width`."""
        threads = min(_ELEMENTS_PER_BLOCK, round_up(width, WARP))
        grid = (rows * divide_up(width, threads),)
        self.launch(module, kernel, grid, threads, width, *arguments, work=work)

    def download(self, view: View, rows: range | None = None) -> Floats:
        rows = range(self.rows(view)) if rows is None else rows
        first = self.address(view.buffer) + rows.start * view.buffer.row_bytes
        whole = self.device.download(first, (len(rows), view.stride), np.float32)
        return np.ascontiguousarray(whole[:, view.first_column :][:, : view.width])

    def as_array(self, view: View) -> Any:
        rows = self.device.as_array(self.address(view.buffer), self.rows(view), view.stride)
        return rows[:, view.first_column : view.first_column + view.width]

    def _flattened(self, arguments: tuple[Any, ...]) -> Iterator[Any]:
        for argument in arguments:
            if isinstance(argument, Struct):
                yield self._resolved(argument)
            elif isinstance(argument, View):
                yield from self._resolved(argument)
            elif isinstance(argument, tuple):
                yield from self._flattened(argument)
            else:
                yield self._resolved(argument)

    def _resolved(self, argument: Any) -> Any:
        """A number, an address, or a tuple of such."""
        match argument:
            case tuple():
                return tuple(map(self._resolved, argument))
            case View():
                return self.address(argument), argument.stride
            case Buffer():
                return self.address(argument)
            case BatchArray() | Sharing():
                return self._inputs[argument]
        return argument


def threads_to_reduce(count: int) -> int:
    """The size of a block that sums `count` values, a few to a thread."""
    return min(_MOST_THREADS, round_up(divide_up(count, 4), WARP))
