"""Turns a routine's ops into the machine's instructions, over buffers that have no place yet."""

from collections.abc import Hashable, Mapping
from typing import Any

import attrs
import numpy as np

from inferloom import Value, ops
from inferloom.arrays import Floats
from inferloom.backend import Node, Routine
from inferloom.tensor import Tensor
from inferloom_backend_kit import group_linears
from inferloom_cpu import _native

INT32_MAX = 2**31 - 1


@attrs.frozen(eq=False)
class Buffer:
    width: int
    is_quantized: bool = False

    @property
    def stride(self) -> int:
        """Bytes from row to row: whole cache lines, and never all in the same cache sets."""
        if self.is_quantized:
            size = self.width // _native.RUN * _native.RUN_BYTES
        else:
            size = 4 * (self.width + -self.width % _native.PADDING)
        size += -size % 64
        return size + 64 if size % 1024 == 0 else size


@attrs.frozen(kw_only=True, eq=False)
class Instruction:
    """One for the machine, or with `custom` instead of an opcode, one for Python."""

    opcode: int | None
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    on_outputs: bool
    fields: Mapping[str, Any] = {}
    label: str = ""
    matrix: Tensor | None = None
    custom: Node | None = None


def lower(routine: Routine, matrices: Mapping[Tensor, tuple[int, Tensor]]) -> list[Instruction]:
    """`matrices` has each tensor's number in the machine, and the form in which it is held."""
    lowering = _Lowering(matrices)
    for group in group_linears(routine.nodes):
        if isinstance(group[0].op, ops.Linear):
            lowering.linears(group)
        else:
            lowering.node(group[0])
    if routine.output is not None:
        lowering.emit("read_out", [lowering.buffers[routine.output]], None)
    return lowering.instructions


def _floats(values: Floats | None) -> Floats | None:
    return None if values is None else np.require(values, np.float32, ["C", "A"])


class _Lowering:
    def __init__(self, matrices: Mapping[Tensor, tuple[int, Tensor]]):
        self.instructions: list[Instruction] = []
        self.buffers: dict[Value, Buffer] = {}
        self._matrices = matrices
        self._columns: dict[Value, int] = {}
        self._turns: dict[Hashable, Buffer] = {}
        self._on_outputs = False  # the planner selects rows once and for all

    def emit(
        self,
        name: str,
        inputs: list[Buffer],
        out: Buffer | None,
        tensor: Tensor | None = None,
        **fields: Any,
    ) -> None:
        held = None
        if tensor is not None:
            fields["matrix"], held = self._matrices[tensor]
        self.instructions.append(
            Instruction(
                opcode=getattr(_native, name.upper()),
                inputs=tuple(inputs),
                outputs=() if out is None else (out,),
                on_outputs=self._on_outputs,
                fields=fields,
                label=name,
                matrix=held,
            )
        )

    def linears(self, nodes: list[Node]) -> None:
        x = self.buffers[nodes[0].inputs[0]]
        linears = [(node.op, node.outputs[0]) for node in nodes if isinstance(node.op, ops.Linear)]
        quantized: dict[str, Buffer] = {}
        inputs = []
        for op, _ in linears:
            weight_type = self._matrices[op.weight][1].type
            if weight_type.block_size > 1 and weight_type.name not in quantized:
                quantized[weight_type.name] = Buffer(x.width, is_quantized=True)
                self.emit("quantize", [x], quantized[weight_type.name], op.weight)
            inputs.append(quantized.get(weight_type.name, x))
        for (op, output), source in zip(linears, inputs, strict=True):
            out = self.buffers[output] = Buffer(output.width)
            self.emit("linear", [source], out, op.weight, bias=_floats(op.bias))

    def node(self, node: Node) -> None:
        op = node.op
        if isinstance(op, ops.Input):
            self._columns[node.outputs[0]] = getattr(_native, op.name.upper())
            return
        inputs = [self.buffers[value] for value in node.inputs if not value.is_ids]
        outputs = [Buffer(value.width) for value in node.outputs]
        self.buffers.update(zip(node.outputs, outputs, strict=True))
        match op:
            case ops.Lookup():
                self.emit("lookup", [], outputs[0], op.table, kind=self._columns[node.inputs[0]])
            case ops.Store():
                self.emit("store", inputs, None, kind=_native.OWN_PAGES, slot=op.slot)
            case ops.Custom():
                self.instructions.append(
                    Instruction(
                        opcode=None,
                        inputs=tuple(inputs),
                        outputs=tuple(outputs),
                        on_outputs=self._on_outputs,
                        custom=node,
                    )
                )
            case _:
                self._compute(op, inputs, outputs[0])

    def _compute(self, op: ops.AnyOp, inputs: list[Buffer], out: Buffer) -> None:
        match op:
            case ops.Norm():
                constants = {"weight": _floats(op.weight), "bias": _floats(op.bias)}
                settings = {"size": len(op.weight), "flag": op.kind == "layer", "factor": op.eps}
                self.emit("norm", inputs, out, None, **constants, **settings)
            case ops.Activation():
                self.emit("activate", inputs, out, kind=getattr(_native, op.kind.upper()))
            case ops.Add():
                self.emit("add", inputs, out)
            case ops.Multiply():
                self.emit("multiply", inputs, out)
            case ops.Affine():
                self.emit("affine", inputs, out, weight=_floats(op.scale), bias=_floats(op.shift))
            case ops.Slice():
                self.emit("copy", inputs, out, start=op.start, size=out.width)
            case ops.Concatenate():
                column = 0
                for part in inputs:
                    self.emit("copy", [part], out, to=column, size=part.width)
                    column += part.width
            case ops.SelectRows():
                self._on_outputs = True
                self.emit("select", inputs, out)
            case ops.Rope():
                operands = [*inputs, self._turns_of(op)]
                self.emit("rotate", operands, out, size=op.head_size, flag=op.pairing == "adjacent")
            case ops.Attention():
                shape = {"kind": _native.PASSING_PAGES, "kv_heads": op.kv_heads}
                self.emit("store", inputs[1:], None, None, size=op.head_size, **shape)
                self._attend(op, inputs[0], out, size=op.head_size, **shape)
            case ops.CachedAttention():
                cross = op.attention.kind == "cross"
                paging = _native.SOURCE_PAGES if cross else _native.OWN_PAGES
                self._attend(op.attention, inputs[0], out, kind=paging, slot=op.slot)
            case _:
                raise AssertionError(f"{op} is lowered elsewhere")

    def _turns_of(self, rope: ops.Rope) -> Buffer:
        """Cosines and sines, computed once a step for all the layers that share them."""
        key = (rope.frequencies.tobytes(), rope.magnitude)
        if key not in self._turns:
            turns = self._turns[key] = Buffer(2 * len(rope.frequencies))
            self.emit("turns", [], turns, weight=_floats(rope.frequencies), factor=rope.magnitude)
        return self._turns[key]

    def _attend(self, op: ops.Attention, queries: Buffer, out: Buffer, **paging: Any) -> None:
        self.emit(
            "attend",
            [queries],
            out,
            heads=op.heads,
            flag=op.kind == "causal",
            factor=op.score_scale,
            soft_cap=op.soft_cap or 0.0,
            window=min(op.window or 0, INT32_MAX),
            weight=_floats(op.alibi_slopes),
            bias=_floats(op.relative_bias),
            **paging,
        )
