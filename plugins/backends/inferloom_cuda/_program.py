"""Runs steps launch by launch, or as a CUDA graph when a small step's shape has run before."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from inferloom.arrays import Ints
from inferloom.backend import (
    Aborted,
    Batch,
    PageKind,
    Pages,
    Plan,
    Program,
    Result,
    Settings,
)
from inferloom_backend_kit import check_cache_types
from inferloom_cuda._buffers import Workspace
from inferloom_cuda._cache import PAGE_SIZE, Cache
from inferloom_cuda._device import Device
from inferloom_cuda._forward import FEW_ROWS, ForwardPass
from inferloom_cuda._lowering import Lowered, lower
from inferloom_cuda._readout import fetch, reduce_rows
from inferloom_cuda._weights import Weights

_MOST_GRAPHS = 128
_NEVER_ABORT = np.zeros(1, np.int32)


class CudaProgram(Program):
    page_size = PAGE_SIZE
    step_tokens = 1024  # a long step amortizes dequantizing each matrix for cuBLAS

    def __init__(self, plan: Plan, settings: Settings):
        check_cache_types(plan, settings)
        self._device = device = Device(settings.device)
        self.device = device.name
        self._cache = Cache(device, plan, settings)
        self._workspace = Workspace(device)
        self._graphs: dict[Hashable, Any] = {}
        """By the shape of the step, least recently used first; None until one is captured."""
        self._moves_at_capture = 0
        try:
            with device.active():
                weights = Weights(device, plan)
                self._routines = {
                    name: lower(routine, weights, self._cache)
                    for name, routine in plan.routines.items()
                }
                for lowered in self._routines.values():
                    for module in lowered.modules:
                        device.load(module)
            self.cache_bytes = self.free_memory()
        except BaseException:
            device.close()
            raise

    def run(self, routine: str, batch: Batch) -> Result:
        lowered = self._routines[routine]
        with self._device.active():
            forward = ForwardPass(
                self._device, self._workspace, self._cache, batch, lowered.bytes_per_row
            )
            if len(batch.tokens) <= FEW_ROWS and lowered.can_be_captured:
                self._run_as_graph(routine, forward, batch)
            else:
                _enqueue(lowered, forward, batch, batch.abort)
            return Result() if lowered.output is None else fetch(forward, lowered.output, batch)

    def reserve_pages(self, count: int) -> None:
        self._cache.pages["full"].reserve(count)

    def copy_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        self._cache.pages["full"].copy(pairs)

    def pages_of_kind(self, kind: PageKind) -> Pages:
        return self._cache.pages[kind]

    def free_memory(self) -> int:
        """Pages are never given back, so this leaves out the room that a full step will need."""
        row_bytes = max((each.bytes_per_row[False] for each in self._routines.values()), default=0)
        yet_to_take = max(0, self.step_tokens * row_bytes - self._workspace.size)
        with self._device.active():
            return max(0, self._device.free_bytes() - yet_to_take)

    def close(self) -> None:
        self._graphs.clear()
        self._routines = {}
        self._device.close()

    def _run_as_graph(self, routine: str, forward: ForwardPass, batch: Batch) -> None:
        lowered = self._routines[routine]
        shape = (routine, len(batch.tokens), len(batch.output_rows), batch.readout, batch.top_k)
        self._drop_stale_graphs()
        if shape not in self._graphs:
            # Nothing may be allocated during a capture, so a plain run comes first.
            _enqueue(lowered, forward, batch, batch.abort)
            self._drop_stale_graphs()
            self._graphs[shape] = None
            if len(self._graphs) > _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            return
        if batch.abort[0]:
            raise Aborted
        graph = self._graphs.pop(shape)
        if graph is None:
            graph = self._device.capture(lambda: _enqueue(lowered, forward, batch, _NEVER_ABORT))
        self._graphs[shape] = graph
        if graph is None:
            _enqueue(lowered, forward, batch, batch.abort)
        else:
            self._device.replay(graph)

    def _drop_stale_graphs(self) -> None:
        """A graph contains the addresses that the workspace had when it was captured."""
        if self._moves_at_capture != self._workspace.moves:
            self._moves_at_capture = self._workspace.moves
            self._graphs.clear()


def _enqueue(lowered: Lowered, forward: ForwardPass, batch: Batch, abort: Ints) -> None:
    has_output = len(batch.output_rows) > 0
    instructions = lowered.instructions if has_output else lowered.instructions_without_output
    for function, arguments in instructions:
        if abort[0]:
            raise Aborted
        function(forward, *arguments)
    if lowered.output and has_output:
        reduce_rows(forward, lowered.output, batch)
