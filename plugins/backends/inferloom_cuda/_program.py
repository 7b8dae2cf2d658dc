"""Runs steps launch by launch, or as a CUDA graph when a small step's shape has run before."""

import contextlib
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from inferloom.backend import (
    Aborted,
    Batch,
    OpTime,
    PageKind,
    Pages,
    Plan,
    Program,
    Result,
    Settings,
)
from inferloom_backend_kit import check_cache_types
from inferloom_cuda._buffers import PlannedWorkspace, Workspace
from inferloom_cuda._cache import PAGE_SIZE, Cache
from inferloom_cuda._device import NULL, Address, Device
from inferloom_cuda._forward import MOST_OWN_ROWS, ForwardPass, Launch, Shape
from inferloom_cuda._inputs import upload_inputs
from inferloom_cuda._lowering import Lowered, lower
from inferloom_cuda._modules import plain_modules
from inferloom_cuda._profile import measure_bandwidth, run_timed
from inferloom_cuda._readout import fetch, reduce_rows
from inferloom_cuda._sources import Module
from inferloom_cuda._weights import Weights

_MOST_SHAPES = 256
# Graphs take device memory too. They leave this much for logits and cuBLAS, which take theirs late.
_LEAST_SPARE_BYTES = 128 << 20


@attrs.define
class _Bound:
    forward: ForwardPass
    has_run: bool = False
    graph: Any = None


class CudaProgram(Program):
    page_size = PAGE_SIZE
    step_tokens = 1024  # a long step amortizes dequantizing each matrix for cuBLAS

    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        approved: frozenset[Module] = frozenset(),
        *,
        multiprocessors: int | None = None,
    ):
        """It may use the `approved` fast modules. Work is shared out as for `multiprocessors`."""
        check_cache_types(plan, settings)
        self._device = device = Device(settings.device)
        device.multiprocessors = multiprocessors or device.multiprocessors
        self.device = device.name
        self._approved: Container[Module] = approved
        self._cache = Cache(device, plan, settings)
        self._workspace = Workspace(device)
        self._full_step = PlannedWorkspace(device)
        self._bound: dict[tuple[str, Shape], _Bound] = {}
        """Least recently used first."""
        self._moves_at_binding = 0
        self._times: dict[str, OpTime] | None = None
        try:
            with device.active():
                weights = Weights(device, plan)
                self._routines = {
                    name: lower(routine, device, weights, self._cache, approved)
                    for name, routine in plan.routines.items()
                }
                for module in (*plain_modules(plan), *approved):
                    device.load(module)
                for lowered in self._routines.values():
                    nowhere: Mapping[Hashable, Address] = defaultdict(lambda: NULL)
                    self._bind(lowered, Shape(self.step_tokens), self._full_step, nowhere)
            self.cache_bytes = self.free_memory()
        except BaseException:
            device.close()
            raise

    def run(self, routine: str, batch: Batch) -> Result:
        lowered, device = self._routines[routine], self._device
        with device.active():
            bound = self._bound_for(routine, batch)
            launches = _until_aborted(bound.forward.launches, batch)
            if self._times is not None:
                run_timed(device, launches, self._times)
            elif graph := self._graph_of(bound, lowered):
                if batch.abort[0]:
                    raise Aborted
                device.replay(graph)
            else:
                _run_each(launches)
            bound.has_run = True
            if lowered.output is None:
                return Result()
            return fetch(bound.forward, lowered.output, batch, self._approved)

    def reserve_pages(self, count: int) -> None:
        self._cache.pages["full"].reserve(count)

    def copy_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        self._cache.pages["full"].copy(pairs)

    def pages_of_kind(self, kind: PageKind) -> Pages:
        return self._cache.pages[kind]

    def free_memory(self) -> int:
        """Pages are never given back, so this leaves out the room that a full step will need."""
        with self._device.active():
            return self._spare_bytes()

    @contextlib.contextmanager
    def profile(self) -> Iterator[list[OpTime]]:
        """Steps run without graphs meanwhile, with an event before and after each launch."""
        times: list[OpTime] = []
        self._times = {}
        try:
            yield times
            times += sorted(self._times.values(), key=lambda each: -each.seconds)
        finally:
            self._times = None

    def read_bandwidth(self) -> float:
        with self._device.active():
            return measure_bandwidth(self._device)

    def close(self) -> None:
        self._bound.clear()
        self._routines = {}
        self._device.close()

    def _spare_bytes(self) -> int:
        return max(0, self._device.free_bytes() - self._workspace.lacks(self._full_step.sizes))

    def _bound_for(self, routine: str, batch: Batch) -> _Bound:
        """Sends the batch, and gives the launches for its shape."""
        lowered, workspace, shape = self._routines[routine], self._workspace, Shape.of(batch)
        shares = {sharing: sharing.shares(batch) for sharing in lowered.sharings}
        inputs = upload_inputs(self._device, workspace, self._cache, batch, shares)
        self._forget_stale_launches()
        bound = self._bound.pop((routine, shape), None)
        while bound is None:
            bound = _Bound(self._bind(lowered, shape, workspace, inputs))
            if self._forget_stale_launches():
                bound = None
        self._bound[routine, shape] = bound
        if len(self._bound) > _MOST_SHAPES:
            del self._bound[next(iter(self._bound))]
        return bound

    def _bind(
        self,
        lowered: Lowered,
        shape: Shape,
        workspace: Workspace,
        inputs: Mapping[Hashable, Address],
    ) -> ForwardPass:
        forward = ForwardPass(self._device, workspace, shape, lowered.bytes_per_row, inputs)
        has_output = shape.output_rows > 0
        instructions = lowered.instructions if has_output else lowered.instructions_without_output
        for function, arguments in instructions:
            function(forward, *arguments)
        if lowered.output and has_output:
            reduce_rows(forward, lowered.output, self._approved)
        return forward

    def _forget_stale_launches(self) -> bool:
        """They hold the addresses that the workspace had when they were bound."""
        has_moved = self._moves_at_binding != self._workspace.moves
        if has_moved:
            self._moves_at_binding = self._workspace.moves
            self._bound.clear()
        return has_moved

    def _graph_of(self, bound: _Bound, lowered: Lowered) -> Any:
        """A capture costs more than a run, so a shape that may never come again gets none."""
        is_small = bound.forward.shape.rows <= MOST_OWN_ROWS
        is_wanted = bound.graph is None and bound.has_run and is_small and lowered.can_be_captured
        if is_wanted and self._spare_bytes() >= _LEAST_SPARE_BYTES:
            bound.graph = self._device.capture(lambda: _run_each(bound.forward.launches))
        return bound.graph


def _until_aborted(launches: Sequence[Launch], batch: Batch) -> Iterator[Launch]:
    for launch in launches:
        if batch.abort[0]:
            raise Aborted
        yield launch


def _run_each(launches: Iterable[Launch]) -> None:
    for launch in launches:
        launch.run()
