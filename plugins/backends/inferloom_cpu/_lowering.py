"""Turns a routine's ops into the machine's instructions, over buffers that have no address yet."""

import itertools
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
        """Bytes from row to row. A multiple of 1,024 would map all rows to the same cache sets."""
        if self.is_quantized:
            size = self.width // _native.RUN * _native.RUN_BYTES
        else:
            size = 4 * (self.width + -self.width % _native.PADDING)
        size += -size % 64
        return size + 64 if size % 1024 == 0 else size


@attrs.frozen
class FileLookup:
    table: Tensor
    ids: str


@attrs.frozen(kw_only=True, eq=False)
class Instruction:
    """An instruction of the machine, or with `on_host` in place of an opcode, one for Python."""

    opcode: int | None
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    on_outputs: bool
    settings: Mapping[str, Any] = {}
    """Those of its opcode, under their names in csrc/instructions.c."""
    label: str = ""
    matrix: Tensor | None = None
    """What a product multiplies by. Other instructions have None."""
    on_host: Node | FileLookup | None = None
    """A plugin's op, or a lookup in a table that is not loaded."""


def lower(routine: Routine, matrices: Mapping[Tensor, tuple[int, Tensor]]) -> list[Instruction]:
    """`matrices` has each tensor's number in the machine, and the form in which it is stored."""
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
        self._id_columns: dict[Value, str] = {}
        self._cos_sin: dict[Hashable, Buffer] = {}
        self._quantized: dict[tuple[Buffer, str], Buffer] = {}
        self._on_outputs = False  # everything after `SelectRows` is on the output rows

    def emit(
        self,
        name: str,
        inputs: list[Buffer],
        out: Buffer | None,
        *,
        multiplies_by: Tensor | None = None,
        **settings: Any,
    ) -> None:
        self.instructions.append(
            Instruction(
                opcode=getattr(_native, name.upper()),
                inputs=tuple(inputs),
                outputs=() if out is None else (out,),
                on_outputs=self._on_outputs,
                settings=settings,
                label=name,
                matrix=multiplies_by,
            )
        )

    def linears(self, nodes: list[Node]) -> None:
        """Quantize their one input first, once for each type, so that the products are a phase."""
        x = self.buffers[nodes[0].inputs[0]]
        linears = [(node.op, node.outputs[0]) for node in nodes if isinstance(node.op, ops.Linear)]
        inputs = [self._input_for(op.weight, x) for op, _ in linears]
        for (op, output), operand in zip(linears, inputs, strict=True):
            number, stored = self._matrices[op.weight]
            out = self.buffers[output] = Buffer(output.width)
            bias = _floats(op.bias)
            self.emit("linear", [operand], out, multiplies_by=stored, matrix=number, bias=bias)

    def node(self, node: Node) -> None:
        op = node.op
        if isinstance(op, ops.Input):
            self._id_columns[node.outputs[0]] = op.name
            return
        inputs = [self.buffers[value] for value in node.inputs if not value.is_ids]
        outputs = [Buffer(value.width) for value in node.outputs]
        self.buffers.update(zip(node.outputs, outputs, strict=True))
        match op:
            case ops.Lookup():
                self._look_up(op.table, self._id_columns[node.inputs[0]], outputs[0])
            case ops.Route():
                self._route(op, inputs[0], *outputs)
            case ops.ExpertLinear():
                self._experts(op, outputs[0], *inputs)
            case ops.Store():
                self.emit("store", inputs, None, slot=op.slot, is_source=False)
            case ops.Custom():
                self._emit_on_host(node, inputs, outputs)
            case _:
                self._compute(op, inputs, outputs[0])

    def _compute(self, op: ops.AnyOp, inputs: list[Buffer], out: Buffer) -> None:
        match op:
            case ops.Norm():
                self.emit(
                    "norm",
                    inputs,
                    out,
                    weight=_floats(op.weight),
                    bias=_floats(op.bias),
                    epsilon=op.eps,
                    is_centered=op.kind == "layer",
                )
            case ops.Activation():
                self.emit("activate", inputs, out, kind=getattr(_native, op.kind.upper()))
            case ops.Add():
                self.emit("add", inputs, out)
            case ops.Multiply():
                self.emit("multiply", inputs, out)
            case ops.Affine():
                self.emit("affine", inputs, out, scale=_floats(op.scale), shift=_floats(op.shift))
            case ops.Clamp():
                self.emit("clamp", inputs, out, low=op.low, high=op.high)
            case ops.Repeat():
                self.emit("repeat", inputs, out)
            case ops.Slice():
                self.emit("copy", inputs, out, x_column=op.start, out_column=0, count=out.width)
            case ops.Concatenate():
                column = 0
                for head, part in itertools.product(range(op.heads), inputs):
                    size = part.width // op.heads
                    self.emit(
                        "copy", [part], out, x_column=head * size, out_column=column, count=size
                    )
                    column += size
            case ops.SelectRows():
                self._on_outputs = True
                self.emit("select", inputs, out)
            case ops.Rope():
                operands = [*inputs, self._cos_sin_table(op)]
                is_adjacent = op.pairing == "adjacent"
                self.emit("rotate", operands, out, head_size=op.head_size, is_adjacent=is_adjacent)
            case ops.Attention():
                shape: dict[str, Any] = {"kv_heads": op.kv_heads, "head_size": op.head_size}
                shape["value_size"] = 0 if op.is_latent else op.value_head_size
                self.emit("store", inputs[1:], None, **shape)
                self._attend(op, inputs[0], out, **shape)
            case ops.CachedAttention():
                is_source = op.attention.kind == "cross"
                self._attend(op.attention, inputs[0], out, slot=op.slot, is_source=is_source)
            case ops.Convolution() | ops.Scan():
                self._recur(op, inputs, out)
            case ops.Stateful():
                self._recur(op.op, inputs, out, state=op.state)
            case _:
                raise AssertionError(f"{op} is lowered elsewhere")

    def _emit_on_host(
        self, work: Node | FileLookup, inputs: list[Buffer], outputs: list[Buffer]
    ) -> None:
        self.instructions.append(
            Instruction(
                opcode=None,
                inputs=tuple(inputs),
                outputs=tuple(outputs),
                on_outputs=self._on_outputs,
                on_host=work,
            )
        )

    def _look_up(self, table: Tensor, ids: str, out: Buffer) -> None:
        if table in self._matrices:
            number, column = self._matrices[table][0], getattr(_native, ids.upper())
            self.emit("lookup", [], out, table=number, ids=column)
        else:
            self._emit_on_host(FileLookup(table, ids), [], [out])

    def _recur(
        self, op: ops.Convolution | ops.Scan, inputs: list[Buffer], out: Buffer, **state: Any
    ) -> None:
        if isinstance(op, ops.Scan):
            self.emit("scan", inputs, out, **attrs.asdict(op), **state)
        else:
            weight, bias, taps = _floats(op.weight.T), _floats(op.bias), op.weight.shape[1]
            self.emit("convolve", inputs, out, weight=weight, bias=bias, taps=taps, **state)

    def _input_for(self, weight: Tensor, x: Buffer) -> Buffer:
        """`x` as a product with this weight takes it."""
        kind = self._matrices[weight][1].type
        if kind.block_size == 1:
            return x
        if (x, kind.name) not in self._quantized:
            out = self._quantized[x, kind.name] = Buffer(x.width, is_quantized=True)
            self.emit("quantize", [x], out, weight_type=_native.TYPES[kind.name])
        return self._quantized[x, kind.name]

    def _route(self, op: ops.Route, logits: Buffer, ids: Buffer, weights: Buffer) -> None:
        chosen = Buffer(2 * op.used + 5 * logits.width)  # route_floats in csrc/machine.h
        self.emit(
            "route",
            [logits],
            chosen,
            used=op.used,
            groups=op.groups,
            groups_used=op.groups_used,
            group_top=op.group_top,
            is_sigmoid=op.scores == "sigmoid",
            normalizes=op.normalize,
            scale=op.scale,
            bias=_floats(op.bias),
        )
        for column, out in ((0, ids), (op.used, weights)):
            self.emit("copy", [chosen], out, x_column=column, out_column=0, count=op.used)

    def _experts(
        self,
        op: ops.ExpertLinear,
        out: Buffer,
        x: Buffer,
        ids: Buffer,
        weights: Buffer | None = None,
    ) -> None:
        number, stored = self._matrices[op.weight]
        count, rows, _ = stored.shape
        products = out if weights is None else Buffer(ids.width * rows)
        self.emit(
            "experts",
            [self._input_for(op.weight, x), ids],
            products,
            multiplies_by=stored,
            stack=number,
            count=count,
            rows=rows,
            scale=_floats(op.scale),
            bias=_floats(op.bias),
        )
        if weights is not None:
            self.emit("mix", [products, weights], out)

    def _cos_sin_table(self, rope: ops.Rope) -> Buffer:
        """It is computed once a step, for all the layers that share it."""
        key = (rope.frequencies.tobytes(), rope.magnitude)
        if key not in self._cos_sin:
            table = self._cos_sin[key] = Buffer(2 * len(rope.frequencies))
            frequencies = _floats(rope.frequencies)
            self.emit("cos_sin", [], table, frequencies=frequencies, magnitude=rope.magnitude)
        return self._cos_sin[key]

    def _attend(self, op: ops.Attention, queries: Buffer, out: Buffer, **kv_location: Any) -> None:
        self.emit(
            "attend",
            [queries],
            out,
            heads=op.heads,
            is_causal=op.kind == "causal",
            scale=op.score_scale,
            soft_cap=op.soft_cap or 0.0,
            window=min(op.window or 0, INT32_MAX),
            alibi_slopes=_floats(op.alibi_slopes),
            relative_bias=_floats(op.relative_bias),
            bias_radius=0 if op.relative_bias is None else op.relative_bias.shape[1] // 2,
            sinks=_floats(op.sinks),
            **kv_location,
        )
