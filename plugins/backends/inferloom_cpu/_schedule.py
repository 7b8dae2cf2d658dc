"""Cuts instructions into phases and sections, and places every buffer in memory."""

import collections
from typing import Any, NamedTuple

import attrs

from inferloom_backend_kit import Lifetime, assign_offsets
from inferloom_cpu import _native
from inferloom_cpu._lowering import INT32_MAX, Buffer, Instruction

# A section takes its rows in blocks, so that its buffers stay near this size for any prompt.
_BLOCK_BYTES = 48 << 20
_MOST_BLOCK_ROWS = 512
_LEAST_BLOCK_ROWS = 24

_INPUT_NAMES = ("x", "y", "values", "log_decays", "rates")  # only a scan has more than two

Phase = list[Instruction]


class Operand(NamedTuple):
    space: int
    offset: int
    stride: int
    width: int


class _Use(NamedTuple):
    section: int
    phase: int
    instruction: int
    op: Instruction


@attrs.frozen
class Schedule:
    sections: list[list[Phase]]
    operands: dict[Buffer, Operand]

    @property
    def batch_row_bytes(self) -> int:
        return _extent(list(self.operands.values()), _native.BATCH)

    def block_rows(self, section: list[Phase]) -> int:
        used = [self.operands[b] for phase in section for op in phase for b in _buffers(op)]
        row_bytes = _extent(used, _native.BLOCK)
        if not row_bytes:
            return INT32_MAX
        return min(max(_BLOCK_BYTES // row_bytes, _LEAST_BLOCK_ROWS), _MOST_BLOCK_ROWS)

    def describe(self, op: Instruction) -> dict[str, Any]:
        """The instruction as the machine takes it."""
        operands = dict(zip(_INPUT_NAMES[: len(op.inputs)], op.inputs, strict=True))
        if op.outputs:
            (operands["out"],) = op.outputs
        placed = {name: self.operands[buffer] for name, buffer in operands.items()}
        return {"opcode": op.opcode, **placed, **op.settings}


def make_schedule(instructions: list[Instruction]) -> Schedule:
    sections: list[list[Phase]] = []
    for op in instructions:
        previous = sections[-1][-1][-1] if sections else None
        if previous is None or not _share_section(previous, op):
            sections.append([[op]])
        elif _joins_phase(sections[-1][-1], op):
            sections[-1][-1].append(op)
        else:
            sections[-1].append([op])
    return Schedule(sections, _place(sections))


def _buffers(op: Instruction) -> tuple[Buffer, ...]:
    return op.inputs + op.outputs


def _extent(operands: list[Operand], space: int) -> int:
    return max((o.offset + o.stride for o in operands if o.space == space), default=0)


def _stands_alone(op: Instruction) -> bool:
    """Attention, scans and Python take all rows at once, so each is a section of its own."""
    return op.opcode in (None, _native.ATTEND, _native.SCAN)


def _reads_earlier_rows(op: Instruction, buffer: Buffer) -> bool:
    return op.opcode == _native.CONVOLVE and buffer in op.inputs


def _share_section(previous: Instruction, op: Instruction) -> bool:
    return previous.on_outputs == op.on_outputs and not any(map(_stands_alone, (previous, op)))


def _joins_phase(phase: Phase, op: Instruction) -> bool:
    first = phase[0]
    if any(_reads_earlier_rows(op, out) for earlier in phase for out in earlier.outputs):
        return False  # another thread may not have written those rows yet
    if first.matrix is None or op.matrix is None:
        return first.matrix is op.matrix  # row ops join only each other
    if first.opcode != op.opcode:
        return False
    if op.opcode == _native.LINEAR:
        return all(op.inputs != earlier.outputs for earlier in phase)
    return (op.inputs, op.matrix.type, op.matrix.columns) == (
        first.inputs,
        first.matrix.type,
        first.matrix.columns,
    )


def _place(sections: list[list[Phase]]) -> dict[Buffer, Operand]:
    """Put each buffer in the smallest space that all of its uses can reach.

    One that is used in several sections needs BATCH, in several phases BLOCK, and otherwise THREAD.
    Its lifetime is counted in the same unit: sections, phases or instructions.
    """
    phases = [(number, phase) for number, section in enumerate(sections) for phase in section]
    in_order = [
        (section, number, op) for number, (section, phase) in enumerate(phases) for op in phase
    ]
    uses: dict[Buffer, list[_Use]] = collections.defaultdict(list)
    for index, (section, phase, op) in enumerate(in_order):
        for buffer in _buffers(op):
            uses[buffer].append(_Use(section, phase, index, op))

    lifetimes: dict[int, dict[Buffer, Lifetime]] = collections.defaultdict(dict)
    for buffer, own in uses.items():
        first, last = own[0], own[-1]
        if first.section != last.section or any(
            _stands_alone(use.op) or _reads_earlier_rows(use.op, buffer) for use in own
        ):
            space, start, stop = _native.BATCH, first.section, last.section
        elif first.phase != last.phase or any(use.op.matrix for use in own):
            space, start, stop = _native.BLOCK, first.phase, last.phase
        else:
            space, start, stop = _native.THREAD, first.instruction, last.instruction
        lifetimes[space][buffer] = Lifetime(size=buffer.stride, first=start, last=stop)
    return {
        buffer: Operand(space, offset, buffer.stride, buffer.width)
        for space, buffers in lifetimes.items()
        for buffer, offset in assign_offsets(buffers).items()
    }
