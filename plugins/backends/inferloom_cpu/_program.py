"""A plan compiled for the C machine."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import get_args

import attrs
import numpy as np

from inferloom import ops
from inferloom.arrays import Floats
from inferloom.backend import (
    Aborted,
    Batch,
    Node,
    OpTime,
    PageKind,
    Pages,
    Plan,
    Program,
    Readout,
    Result,
    Settings,
)
from inferloom.errors import BackendError, InvalidInput
from inferloom_backend_kit import check_cache_types, run_on_host
from inferloom_cpu import _native
from inferloom_cpu._handle import MachineHandle
from inferloom_cpu._loading import load_machine
from inferloom_cpu._lowering import Buffer, FileLookup, Instruction, lower
from inferloom_cpu._messages import OUT_OF_MEMORY
from inferloom_cpu._pages import CpuPages
from inferloom_cpu._profile import FLOAT32, INT8, sum_times
from inferloom_cpu._schedule import Phase, Schedule, make_schedule
from inferloom_cpu._tables import look_up
from inferloom_cpu._threads import default_threads
from inferloom_cpu._weights import number_matrices

_READOUTS = {readout: getattr(_native, readout.name) for readout in Readout}


@attrs.frozen(kw_only=True)
class _Prepared:
    schedule: Schedule
    pieces: list[range | Instruction]
    """Ranges of the machine's sections, with Python's instructions between them."""
    row_floats: int
    width: int


class CpuProgram(Program):
    page_size = _native.PAGE_TOKENS

    def __init__(self, plan: Plan, settings: Settings):
        check_cache_types(plan, settings)
        instruction_set = _instruction_set(settings.device)
        self.threads = settings.threads or default_threads()
        noun = "thread" if self.threads == 1 else "threads"
        self.device = f"{instruction_set}, {self.threads} {noun}"
        self._instruction_set = instruction_set
        self._plan = plan
        self._matrices = number_matrices(plan)
        self._prepared: dict[str, _Prepared] = {}
        self._phases: list[Phase] = []
        self._batch_values: Floats = np.empty(0, np.float32)
        stored = [matrix for _, matrix in self._matrices.values()]
        machine = load_machine(stored, plan, settings, instruction_set, self.threads)
        self._machine = MachineHandle(machine)
        self._pages = {kind: CpuPages(self._machine, kind) for kind in get_args(PageKind)}

    @property
    def page_format(self) -> str:
        return self._instruction_set  # the threads change no bit

    def run(self, routine: str, batch: Batch) -> Result:
        prepared = self._prepared.get(routine) or self._prepare(routine)
        try:
            return self._run(prepared, batch)
        except MemoryError:
            rows = len(batch.tokens)
            message = f"There is no memory for a step of {rows:,} tokens. {OUT_OF_MEMORY}"
            raise BackendError(message) from None

    def reserve_pages(self, count: int) -> None:
        self._pages["full"].reserve(count)

    def copy_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        self._pages["full"].copy(pairs)

    def pages_of_kind(self, kind: PageKind) -> Pages:
        return self._pages[kind]

    def pause_threads(self) -> None:
        _native.pause_threads(self._machine.get())

    def close(self) -> None:
        self._machine.close()
        self._batch_values = np.empty(0, np.float32)

    @contextlib.contextmanager
    def profile(self) -> Iterator[list[OpTime]]:
        times: list[OpTime] = []
        _native.take_times(self._machine.get(), True)
        try:
            yield times
        finally:
            times += sum_times(self._phases, _native.take_times(self._machine.get(), False))

    def read_bandwidth(self) -> float:
        """Measure the bytes a second that these threads read. For a small model it borrows 1 GB."""
        try:
            return _native.read_bandwidth(self._machine.get())
        except MemoryError:
            raise BackendError("Measuring the memory's speed needs 1 GB of it free.") from None

    def arithmetic_rates(self) -> dict[str, float]:
        return {
            name: _native.arithmetic_rate(self._machine.get(), name == INT8)
            for name in (INT8, FLOAT32)
        }

    def _prepare(self, name: str) -> _Prepared:
        routine = self._plan.routines[name]
        schedule = make_schedule(lower(routine, self._matrices))
        pieces: list[range | Instruction] = []
        for section in schedule.sections:
            first = section[0][0]
            if first.on_host is not None:
                pieces.append(first)
                continue
            phases = [[schedule.describe(op) for op in phase] for phase in section]
            block_rows = schedule.block_rows(section)
            number = _native.add_section(self._machine.get(), first.on_outputs, block_rows, phases)
            self._phases += section
            if pieces and isinstance(pieces[-1], range):
                pieces[-1] = range(pieces[-1].start, number + 1)
            else:
                pieces.append(range(number, number + 1))
        self._prepared[name] = _Prepared(
            schedule=schedule,
            pieces=pieces,
            row_floats=schedule.batch_row_bytes // 4,
            width=routine.output.width if routine.output else 0,
        )
        return self._prepared[name]

    def _run(self, prepared: _Prepared, batch: Batch) -> Result:
        if len(self._batch_values) < prepared.row_floats * len(batch.tokens):
            self._batch_values = _aligned_floats(prepared.row_floats * len(batch.tokens))
        count = len(batch.output_rows) if prepared.width else 0
        wants_values = batch.readout is Readout.VALUES
        top_k = batch.top_k
        floats = np.empty((count, top_k or prepared.width) if wants_values else count, np.float32)
        argmax = np.empty(count * (1 + top_k), np.int32)
        arrays = (
            *(batch.tokens, batch.positions, batch.segments, batch.starts),
            *(batch.page_tables, batch.source_tables, batch.window_tables, batch.state_pages),
            *(batch.source_lengths, batch.output_rows, batch.targets, batch.abort),
            *(argmax, floats, self._batch_values),
        )
        readout = _READOUTS[batch.readout]
        for piece in prepared.pieces:
            if isinstance(piece, Instruction):
                self._run_on_host(prepared.schedule, piece, batch)
                continue
            try:
                finished = _native.run(
                    self._machine.get(), piece.start, piece.stop, readout, arrays, top_k
                )
            except ValueError as error:
                raise InvalidInput(str(error)) from None
            if not finished:
                raise Aborted
        if not prepared.width:
            return Result()
        if top_k:
            columns = argmax[count:].reshape(count, top_k)
            return Result(values=floats, columns=columns, argmax=argmax[:count])
        if wants_values:
            return Result(values=floats)
        return Result(argmax=argmax, logprobs=floats if batch.readout is Readout.LOGPROBS else None)

    def _run_on_host(self, schedule: Schedule, op: Instruction, batch: Batch) -> None:
        work, rows = op.on_host, len(batch.output_rows if op.on_outputs else batch.tokens)

        def view(buffer: Buffer) -> Floats:
            _, offset, stride, width = schedule.operands[buffer]
            start = offset // 4 * len(batch.tokens)
            return self._batch_values[start : start + rows * stride // 4].reshape(rows, -1)[
                :, :width
            ]

        if rows and isinstance(work, FileLookup):
            look_up(work.table, getattr(batch, work.ids), view(op.outputs[0]))
        elif rows:
            assert isinstance(work, Node) and isinstance(work.op, ops.Custom)
            results = run_on_host(work.op, [view(x) for x in op.inputs], work.outputs)
            for buffer, result in zip(op.outputs, results, strict=True):
                view(buffer)[:] = result


def _aligned_floats(count: int) -> Floats:
    """At least `count` zeros that start on a cache line."""
    memory = np.zeros(count + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :]


def _instruction_set(device: str | None) -> str:
    available = _native.instruction_sets()
    if device in (None, "cpu"):
        return available[0]
    if device not in available:
        raise BackendError(
            f"The cpu backend cannot run on {device!r} here. Choose from: {', '.join(available)}."
        )
    return device
