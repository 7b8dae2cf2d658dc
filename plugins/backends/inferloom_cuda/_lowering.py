"""Turns a routine into as few launches as it can, since their overhead dominates a decode step.

Products of one input become one product. A product, activation or rope with a single reader is
deferred, so that the reader can fuse it. A value is quantized by the kernel that makes it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, assert_never, get_args

import attrs
import numpy as np

from inferloom import Value, ops
from inferloom.backend import Node, Routine, Slot
from inferloom.tensor import WeightType
from inferloom_backend_kit import group_linears
from inferloom_cuda import _attention, _experts, _recurrence, _rows
from inferloom_cuda._buffers import ALIGNED_FLOATS, Buffer, Int8Buffer, View, place_buffers
from inferloom_cuda._cache import Cache, SlotLayout
from inferloom_cuda._device import NULL, Address
from inferloom_cuda._formats import matrix_kernels, takes_int8
from inferloom_cuda._forward import NO_VIEW, BatchArray
from inferloom_cuda._readout import READOUT_KERNELS
from inferloom_cuda._sources import ROW_KERNELS, Module
from inferloom_cuda._weights import Weights

_Op = TypeVar("_Op", ops.Linear, ops.Activation, ops.Rope)

_NO_ROPE = (NULL, 0, False, 1.0)


class Instruction(NamedTuple):
    """Runs as `function(forward, *arguments)`. All its buffers are among the arguments."""

    function: Callable[..., None]
    arguments: tuple[Any, ...]

    @property
    def buffers(self) -> list[Buffer]:
        buffers = [x.buffer if isinstance(x, View) else x for x in self.arguments]
        return [buffer for buffer in buffers if isinstance(buffer, Buffer)]

    @property
    def is_for_output_rows(self) -> bool:
        return any(buffer.selected for buffer in self.buffers)


@attrs.frozen(kw_only=True)
class Lowered:
    instructions: Sequence[Instruction]
    instructions_without_output: Sequence[Instruction]
    output: View | None
    bytes_per_row: dict[bool, int]
    can_be_captured: bool
    modules: frozenset[Module]
    """All that its instructions may launch."""


def lower(routine: Routine, weights: Weights, cache: Cache) -> Lowered:
    lowering = _Lowering(routine, weights, cache)
    for group in group_linears(routine.nodes, key=lowering.matrix_key):
        lowering.add(group)
    output = None if routine.output is None else lowering.view(routine.output)
    instructions = lowering.instructions
    uses = [each.buffers for each in instructions] + ([[output.buffer]] if output else [])
    return Lowered(
        instructions=instructions,
        instructions_without_output=[each for each in instructions if not each.is_for_output_rows],
        output=output,
        bytes_per_row=place_buffers(uses),
        can_be_captured=not any(isinstance(node.op, ops.Custom) for node in routine.nodes),
        modules=frozenset(each for node in routine.nodes for each in _modules(node.op, weights)),
    )


def _modules(op: object, weights: Weights) -> list[Module]:
    match op:
        case ops.Input():
            return [ROW_KERNELS, READOUT_KERNELS]
        case ops.Lookup(table=matrix) | ops.Linear(weight=matrix):
            return [matrix_kernels(weights.type_of(matrix).name)]
        case ops.ExpertLinear():
            return [matrix_kernels(weights.type_of(op.weight).name), _experts.ROUTING_KERNELS]
        case ops.Route():
            return [_experts.ROUTING_KERNELS]
        case ops.Store():
            return [_attention.STORE_KERNELS]
        case ops.Attention():
            return [_attention.STORE_KERNELS, _attention.attention_kernels(op)]
        case ops.Convolution():
            return [_recurrence.CONVOLUTION_KERNELS]
        case ops.Scan():
            return [_recurrence.scan_kernels(op.key_size)]
        case ops.CachedAttention(attention=inner) | ops.Stateful(op=inner):
            return _modules(inner, weights)
    return []


class _Lowering:
    def __init__(self, routine: Routine, weights: Weights, cache: Cache):
        self.instructions: list[Instruction] = []
        self._output = routine.output
        self._weights = weights
        self._slots = cache.layouts
        self._state_offsets = cache.state_offsets
        self._views: dict[Value, View] = {}
        self._int8: dict[Value, Int8Buffer] = {}
        self._tiles: dict[Value, Buffer] = {}
        self._deferred: dict[Value, Node] = {}
        self._ids: dict[Value, str] = {}
        self._selected: set[Value] = set()
        self._readers: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in routine.nodes:
            for value in node.inputs:
                self._readers[value].append(node)
            if isinstance(node.op, ops.SelectRows) or self._selected.intersection(node.inputs):
                self._selected.update(node.outputs)

    def matrix_key(self, node: Node) -> Hashable:
        """Products share a matrix if they have one type, and each result starts aligned."""
        assert isinstance(node.op, ops.Linear)
        is_aligned = node.op.weight.row_count % ALIGNED_FLOATS == 0
        return self._weights.type_of(node.op.weight).name if is_aligned else node

    def add(self, group: Sequence[Node]) -> None:
        node = group[0]
        if len(group) > 1:
            self._products(group)
        elif self._may_fuse_into_reader(node):
            self._deferred[node.outputs[0]] = node
        else:
            self._lower(node)

    def view(self, value: Value) -> View:
        if value in self._deferred:
            self._lower(self._deferred.pop(value))
        return self._views[value]

    def _may_fuse_into_reader(self, node: Node) -> bool:
        if not isinstance(node.op, ops.Linear | ops.Activation | ops.Rope):
            return False
        (result,) = node.outputs
        return len(self._readers[result]) == 1 and result is not self._output

    def _lower(self, node: Node) -> None:
        constant, inputs, outputs = self._weights.constant, node.inputs, node.outputs
        match op := node.op:
            case ops.Input():
                self._ids[outputs[0]] = op.name
            case ops.Lookup():
                table = self._weights.matrix([op.table])
                self._emit(table.look_up, self._new_view(outputs[0]), self._ids[inputs[0]])
            case ops.Linear():
                self._products([node])
            case ops.Route():
                _experts.check_expert_count(inputs[0].width)
                logits = self.view(inputs[0])
                self._emit(
                    _experts.route, *map(self._new_view, outputs), logits, op, constant(op.bias)
                )
            case ops.ExpertLinear():
                self._multiply_experts(outputs[0], op, *inputs)
            case ops.Norm():
                x, is_whole_row = self.view(inputs[0]), len(op.weight) == inputs[0].width
                int8_out = self._int8_out(outputs[0]) if is_whole_row else NULL
                tables = constant(op.weight), constant(op.bias)
                self._emit(_rows.normalize, self._new_view(outputs[0]), int8_out, x, op, tables)
            case ops.Activation():
                self._activate(outputs[0], op, inputs[0], NO_VIEW)
            case ops.Add() | ops.Multiply():
                self._combine(outputs[0], *inputs, is_product=isinstance(op, ops.Multiply))
            case ops.Affine():
                rows = constant(op.scale), constant(op.shift)
                self._elementwise("affine", outputs[0], self.view(inputs[0]), rows)
            case ops.Clamp():
                bounds = float(op.low), float(op.high)
                self._elementwise("clamp_values", outputs[0], self.view(inputs[0]), bounds)
            case ops.Repeat():
                self._elementwise("repeat_values", outputs[0], self.view(inputs[0]), op.times)
            case ops.Slice():
                columns = self.view(inputs[0]).columns(op.start, op.stop - op.start)
                if op.start % ALIGNED_FLOATS:
                    self._elementwise("copy_rows", outputs[0], columns, NULL)
                else:
                    self._views[outputs[0]] = columns
            case ops.Concatenate():
                out, start = self._new_view(outputs[0]), 0
                for part in map(self.view, inputs):
                    size, pitch = part.width // op.heads, out.width // op.heads
                    self._emit(_rows.elementwise, "place_heads", part, out, size, start, pitch)
                    start += size
            case ops.SelectRows():
                self._elementwise(
                    "copy_rows", outputs[0], self.view(inputs[0]), BatchArray.OUTPUT_ROWS
                )
            case ops.Rope():
                arguments = (BatchArray.ROWS, op.head_size, self._rope_arguments(op))
                self._elementwise("rotate_heads", outputs[0], self.view(inputs[0]), arguments)
            case ops.Attention():
                value_size = 0 if op.is_latent else op.value_head_size
                slot = Slot(kv_heads=op.kv_heads, head_size=op.head_size, value_size=value_size)
                layout = SlotLayout(slot, "f32", "f32")
                scratch = Buffer(layout.entry_bytes, selected=False)
                self._store(scratch, layout, *inputs[1:])
                self._attend(outputs[0], inputs[0], op, scratch, layout)
            case ops.Store():
                self._store(NULL, self._slots[op.slot], *inputs)
            case ops.CachedAttention():
                self._attend(outputs[0], inputs[0], op.attention, NULL, self._slots[op.slot])
            case ops.Convolution() | ops.Scan():
                self._recur(outputs[0], inputs, op, _recurrence.NO_STATE)
            case ops.Stateful():
                self._recur(outputs[0], inputs, op.op, self._state_offsets[op.state])
            case ops.Custom():
                views = [*map(self.view, inputs), *map(self._new_view, outputs)]
                self._emit(_rows.custom, op, outputs, *views)
            case _:
                assert_never(op)

    def _products(self, group: Sequence[Node]) -> None:
        """Run linears of one input as one product, of which each result is some columns."""
        (x,) = group[0].inputs
        results = [node.outputs[0] for node in group]
        out, start = View.new(sum(result.width for result in results), x in self._selected), 0
        for result in results:
            self._views[result] = out.columns(start, result.width)
            start += result.width
        linears = [node.op for node in group if isinstance(node.op, ops.Linear)]
        self._multiply(out, linears, x, None)

    def _multiply(
        self, out: View, linears: Sequence[ops.Linear], value: Value, residual: View | None
    ) -> None:
        matrix, x = self._weights.matrix([op.weight for op in linears]), self.view(value)
        int8_x = self._int8_in(value, matrix.type)
        bias = NULL
        if any(op.bias is not None for op in linears):
            biases = [
                np.zeros(op.weight.row_count) if op.bias is None else op.bias for op in linears
            ]
            bias = self._weights.constant(np.concatenate(biases, dtype=np.float32))
        self._emit(matrix.multiply, out, x, int8_x, bias, residual)

    def _multiply_experts(
        self,
        result: Value,
        op: ops.ExpertLinear,
        value: Value,
        ids: Value,
        weights: Value | None = None,
    ) -> None:
        experts, rows, _ = op.weight.shape
        stack = _experts.Stack(
            matrix=self._weights.matrix([op.weight]),
            experts=experts,
            scales=self._weights.constant(op.scale),
            biases=self._weights.constant(op.bias),
        )
        x, chosen = self.view(value), self.view(ids)
        if int8_x := self._int8_in(value, stack.matrix.type):
            int8_x.is_for_experts = True
        if ids not in self._tiles:
            self._tiles[ids] = _experts.tile_buffer(chosen, experts)
            self._emit(_experts.sort_pairs, self._tiles[ids], chosen, experts)
        products = View.new(ids.width * rows, result in self._selected)
        self._emit(stack.multiply, products, x, int8_x, chosen, self._tiles[ids])
        if weights is None:
            self._views[result] = products
        else:
            self._emit(_experts.sum_products, self._new_view(result), products, self.view(weights))

    def _combine(self, result: Value, left: Value, right: Value, *, is_product: bool) -> None:
        for first, other in ((left, right), (right, left)):
            if is_product and (activation := self._take(first, ops.Activation)):
                self._activate(result, *activation, self.view(other))
                return
            if not is_product and (product := self._take(first, ops.Linear)):
                self._multiply(self._new_view(result), [product[0]], product[1], self.view(other))
                return
        self._elementwise("combine", result, self.view(left), self.view(right), is_product)

    def _activate(self, result: Value, op: ops.Activation, x: Value, factors: Any) -> None:
        kind = get_args(ops.ActivationKind).index(op.kind)
        self._elementwise("activate", result, self._int8_out(result), self.view(x), factors, kind)

    def _recur(
        self,
        result: Value,
        inputs: Sequence[Value],
        op: ops.Convolution | ops.Scan,
        state_offset: int,
    ) -> None:
        views, out = [*map(self.view, inputs)], self._new_view(result)
        if isinstance(op, ops.Scan):
            _recurrence.check_key_size(op.key_size)
            self._emit(_recurrence.scan, out, op, state_offset, *views)
        else:
            tables = self._weights.constant(op.weight.T), self._weights.constant(op.bias)
            self._emit(_recurrence.convolve, out, *views, op, tables, state_offset)

    def _store(
        self, scratch: Buffer | Address, layout: SlotLayout, k: Value, v: Value | None = None
    ) -> None:
        keys, rope = self._before_rope(k, layout.slot.head_size)
        values = None if v is None else self.view(v)
        self._emit(_attention.store, keys, values, scratch, layout, rope)

    def _attend(
        self,
        result: Value,
        q: Value,
        op: ops.Attention,
        scratch: Buffer | Address,
        layout: SlotLayout,
    ) -> None:
        _attention.check_head_size(op)
        queries, rope = self._before_rope(q, op.head_size)
        constant = self._weights.constant
        biases, sinks = (constant(op.alibi_slopes), constant(op.relative_bias)), constant(op.sinks)
        outputs = self._new_view(result), self._int8_out(result)
        self._emit(_attention.attend, *outputs, queries, scratch, layout, rope, op, biases, sinks)

    def _before_rope(self, value: Value, head_size: int) -> tuple[View, tuple[Any, ...]]:
        """The heads to read, and the rope that the reader has yet to apply."""
        node = self._deferred.get(value)
        if node and isinstance(node.op, ops.Rope) and node.op.head_size == head_size:
            del self._deferred[value]
            return self.view(node.inputs[0]), self._rope_arguments(node.op)
        return self.view(value), _NO_ROPE

    def _rope_arguments(self, op: ops.Rope) -> tuple[Any, ...]:
        frequencies = self._weights.constant(op.frequencies)
        return frequencies, len(op.frequencies), op.pairing == "adjacent", float(op.magnitude)

    def _take(self, value: Value, kind: type[_Op]) -> tuple[_Op, Value] | None:
        """Take over the deferred op that makes `value`, with its input, if it is of this kind."""
        node = self._deferred.get(value)
        if node is None or not isinstance(node.op, kind):
            return None
        del self._deferred[value]
        return node.op, node.inputs[0]

    def _int8_in(self, value: Value, weight_type: WeightType) -> Int8Buffer | None:
        """`value` quantized, if a product with such weights takes it so."""
        if not takes_int8(weight_type):
            return None
        if value not in self._int8:
            self._int8[value] = self.view(value).int8_buffer()
            self._emit(_rows.quantize, self.view(value), self._int8[value])
        return self._int8[value]

    def _int8_out(self, value: Value) -> Int8Buffer | Address:
        """Where the kernel that makes `value` should also write it quantized, if anywhere."""
        for node in self._readers[value]:
            if (
                isinstance(node.op, ops.Linear | ops.ExpertLinear)
                and node.inputs[0] is value
                and takes_int8(self._weights.type_of(node.op.weight))
            ):
                self._int8[value] = View.new(value.width, value in self._selected).int8_buffer()
                return self._int8[value]
        return NULL

    def _new_view(self, value: Value) -> View:
        self._views[value] = View.new(value.width, value in self._selected)
        return self._views[value]

    def _elementwise(self, kernel: str, result: Value, *arguments: Any) -> None:
        self._emit(_rows.elementwise, kernel, self._new_view(result), *arguments)

    def _emit(self, function: Callable[..., None], *arguments: Any) -> None:
        self.instructions.append(Instruction(function, arguments))
