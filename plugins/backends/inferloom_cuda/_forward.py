"""One batch on the device: where its inputs and buffers lie, and how kernels are given them."""

import enum
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from inferloom.arrays import Floats
from inferloom.backend import Batch, Readout
from inferloom_cuda._buffers import FLOAT_BYTES, Buffer, Int8Buffer, View, Workspace
from inferloom_cuda._cache import Cache
from inferloom_cuda._device import NULL, WARP, Address, Device, divide_up, round_up
from inferloom_cuda._sources import Module

FEW_ROWS = 32
"""Up to this many rows take our own matrix kernels, which a graph can capture; more take cuBLAS."""

NO_VIEW = (NULL, 0)

TABLES = ("full", "window", "source", "state")
"""A sequence's lists of pages, in the order of `Table` in common.cuh."""

_ROW = np.dtype(
    [(name, np.uint64) for name in TABLES]
    + [(name, np.int32) for name in ("token", "position", "segment", "source_length")]
    + [(name, np.int32) for name in ("rows_before", "rows_after")]
)
_ELEMENTS_PER_BLOCK = 256
_MOST_THREADS = 1024


class BatchArray(enum.Enum):
    """The batch's arrays, as arguments of a kernel."""

    ROWS = enum.auto()
    OUTPUT_ROWS = enum.auto()
    TARGETS = enum.auto()


class ForwardPass:
    """Until the workspace moves, its addresses depend only on the counts of rows and output rows.

    Everything else reaches the kernels through device memory, so a CUDA graph can be replayed.
    """

    def __init__(
        self,
        device: Device,
        workspace: Workspace,
        cache: Cache,
        batch: Batch,
        bytes_per_row: Mapping[bool, int],
    ):
        self.device = device
        self.workspace = workspace
        self._row_counts = {False: len(batch.tokens), True: len(batch.output_rows)}
        sizes = {kind: count * bytes_per_row[kind] for kind, count in self._row_counts.items()}
        values = workspace.area("the values of a step", sum(sizes.values()))
        self._arenas = {False: values, True: values + sizes[False]}
        self._batch_arrays = self._upload(batch, cache)

    def rows(self, of: View | Buffer) -> int:
        return self._row_counts[(of.buffer if isinstance(of, View) else of).selected]

    def address(self, of: View | Buffer) -> Address:
        if isinstance(of, View):
            return self.address(of.buffer) + FLOAT_BYTES * of.first_column
        if isinstance(of, Int8Buffer) and self.rows(of) > FEW_ROWS and not of.is_for_experts:
            return NULL
        return self._arenas[of.selected] + of.offset_per_row * self.rows(of)

    def launch(
        self, module: Module, kernel: str, grid: tuple[int, ...], threads: int, *arguments: Any
    ) -> None:
        """A view is passed as its address and stride, and a tuple as its members."""
        self.device.launch(module, kernel, grid, threads, list(self._flattened(arguments)))

    def launch_elementwise(
        self, module: Module, kernel: str, rows: int, width: int, *arguments: Any
    ) -> None:
        """Launch a thread for each element. The kernel's first argument is `width`."""
        threads = min(_ELEMENTS_PER_BLOCK, round_up(width, WARP))
        self.launch(module, kernel, (rows * divide_up(width, threads),), threads, width, *arguments)

    def download(self, view: View) -> Floats:
        shape = (self.rows(view), view.stride)
        rows = self.device.download(self.address(view.buffer), shape, np.float32)
        return np.ascontiguousarray(rows[:, view.first_column :][:, : view.width])

    def as_array(self, view: View) -> Any:
        rows = self.device.as_array(self.address(view.buffer), self.rows(view), view.stride)
        return rows[:, view.first_column : view.first_column + view.width]

    def _flattened(self, arguments: tuple[Any, ...]) -> Iterator[Address | int | float]:
        for argument in arguments:
            if isinstance(argument, tuple):
                yield from self._flattened(argument)
            elif isinstance(argument, View):
                yield from (self.address(argument), argument.stride)
            elif isinstance(argument, Buffer):
                yield self.address(argument)
            else:
                yield self._batch_arrays[argument] if isinstance(argument, BatchArray) else argument

    def _upload(self, batch: Batch, cache: Cache) -> dict[BatchArray, Address]:
        """Send everything in one copy. The page tables come last, since their size varies."""
        rows = np.empty(len(batch.tokens), _ROW)
        is_scored = batch.readout is Readout.LOGPROBS
        targets = batch.targets if is_scored else np.zeros_like(batch.output_rows)
        tables = [
            cache.pages["full"].addresses(batch.page_tables),
            cache.pages["window"].addresses(batch.window_tables),
            cache.pages["full"].addresses(batch.source_tables),
            cache.pages["state"].addresses(batch.state_pages),
        ]
        parts = [rows, batch.output_rows, targets, *tables]
        offsets = np.cumsum([0, *(part.nbytes for part in parts)]).tolist()
        first = self.workspace.area("the inputs of a step", offsets[-1])

        sequences = np.repeat(np.arange(len(batch.starts) - 1), np.diff(batch.starts))
        for field, table, offset in zip(TABLES, tables, offsets[3:], strict=False):
            rows[field] = int(first) + offset + sequences * table.shape[1] * table.itemsize
        rows["token"] = batch.tokens
        rows["position"] = batch.positions
        rows["segment"] = batch.segments
        rows["source_length"] = batch.source_lengths[sequences]
        rows["rows_before"] = np.arange(len(rows)) - batch.starts[sequences]
        rows["rows_after"] = batch.starts[sequences + 1] - 1 - np.arange(len(rows))
        self.device.upload(first, np.concatenate([part.ravel().view(np.uint8) for part in parts]))
        return {name: first + offset for name, offset in zip(BatchArray, offsets, strict=False)}


def threads_to_reduce(count: int) -> int:
    """The size of a block that sums `count` values, a few to a thread."""
    return min(_MOST_THREADS, round_up(divide_up(count, 4), WARP))
