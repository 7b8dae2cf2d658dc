"""Cuts instructions into stages and sections, and gives every buffer its place."""

import collections
from typing import Any, NamedTuple

import attrs

from inferloom_backend_kit import Lifetime, assign_offsets
from inferloom_cpu import _native
from inferloom_cpu._lowering import INT32_MAX, Buffer, Instruction

# However long a text or wide a vocabulary, the values within a section take no more than this.
_BLOCK_BYTES = 48 << 20
_MOST_BLOCK_ROWS = 512
_LEAST_BLOCK_ROWS = 24

Stage = list[Instruction]


class Operand(NamedTuple):
    space: int
    offset: int
    stride: int
    width: int


@attrs.frozen
class Schedule:
    sections: list[list[Stage]]
    operands: dict[Buffer, Operand]

    @property
    def whole_row_bytes(self) -> int:
        return _extent(list(self.operands.values()), _native.WHOLE)

    def block_rows(self, section: list[Stage]) -> int:
        used = [self.operands[b] for stage in section for op in stage for b in _buffers(op)]
        row_bytes = _extent(used, _native.BLOCK)
        if not row_bytes:
            return INT32_MAX
        return min(max(_BLOCK_BYTES // row_bytes, _LEAST_BLOCK_ROWS), _MOST_BLOCK_ROWS)

    def describe(self, op: Instruction) -> dict[str, Any]:
        """The instruction as the machine takes it."""
        named = [*zip("xy", op.inputs, strict=False), *(("out", out) for out in op.outputs)]
        return {"opcode": op.opcode, **op.fields, **{k: self.operands[b] for k, b in named}}


def make_schedule(instructions: list[Instruction]) -> Schedule:
    sections: list[list[Stage]] = []
    for op in instructions:
        previous = sections[-1][-1][-1] if sections else None
        if previous is None or not _share_section(previous, op):
            sections.append([[op]])
        elif _joins_stage(sections[-1][-1], op):
            sections[-1][-1].append(op)
        else:
            sections[-1].append([op])
    return Schedule(sections, _place(sections))


def _buffers(op: Instruction) -> tuple[Buffer, ...]:
    return op.inputs + op.outputs


def _extent(operands: list[Operand], space: int) -> int:
    return max((o.offset + o.stride for o in operands if o.space == space), default=0)


def _stands_alone(op: Instruction) -> bool:
    return op.opcode in (None, _native.ATTEND)


def _share_section(previous: Instruction, op: Instruction) -> bool:
    return previous.on_outputs == op.on_outputs and not any(map(_stands_alone, (previous, op)))


def _joins_stage(stage: Stage, op: Instruction) -> bool:
    if (stage[0].opcode == _native.LINEAR) != (op.opcode == _native.LINEAR):
        return False
    return op.opcode != _native.LINEAR or all(op.inputs != earlier.outputs for earlier in stage)


def _place(sections: list[list[Stage]]) -> dict[Buffer, Operand]:
    """Keep each buffer in the smallest space that all its users can reach.

    The spaces are numbered by the clocks that they go by: sections, stages and instructions.
    """
    uses: dict[Buffer, list[tuple[int, int, int]]] = collections.defaultdict(list)
    widest: dict[Buffer, int] = collections.defaultdict(lambda: _native.THREAD)
    stages = [(number, stage) for number, section in enumerate(sections) for stage in section]
    steps = [
        (section, number, op) for number, (section, stage) in enumerate(stages) for op in stage
    ]
    for moment, (section, stage, op) in enumerate(steps):
        for buffer in _buffers(op):
            uses[buffer].append((section, stage, moment))
            if _stands_alone(op):
                widest[buffer] = _native.WHOLE
            elif op.opcode == _native.LINEAR:
                widest[buffer] = min(widest[buffer], _native.BLOCK)
    lifetimes: dict[int, dict[Buffer, Lifetime]] = collections.defaultdict(dict)
    for buffer, (first, *later) in uses.items():
        last = later[-1] if later else first
        space = next((s for s in range(widest[buffer]) if first[s] != last[s]), widest[buffer])
        lifetimes[space][buffer] = Lifetime(
            size=buffer.stride, first=first[space], last=last[space]
        )
    return {
        buffer: Operand(space, offset, buffer.stride, buffer.width)
        for space, buffers in lifetimes.items()
        for buffer, offset in assign_offsets(buffers).items()
    }
