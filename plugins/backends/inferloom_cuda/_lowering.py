"""Turns a routine into as few launches as it can, since their overhead dominates a decode step.

Products of one input become one product. A product, activation or rope with a single reader is
deferred, so that the reader can fuse it, and so is a store until its attention.
"""

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, assert_never

import attrs
import numpy as np

from inferloom import Value, ops
from inferloom.backend import Node, Routine, Slot
from inferloom_backend_kit import group_linears
from inferloom_cuda import _attention, _experts, _recurrence, _rows
from inferloom_cuda._attention import NO_ROPE, Attention, Entries, NewEntries
from inferloom_cuda._buffers import ALIGNED_FLOATS, Buffer, View, place_buffers
from inferloom_cuda._cache import Cache, SlotLayout
from inferloom_cuda._device import NULL, Device
from inferloom_cuda._forward import NO_VIEW, Struct
from inferloom_cuda._fusion import Fusion
from inferloom_cuda._inputs import BatchArray
from inferloom_cuda._multiplying import multiply
from inferloom_cuda._products import NO_NORM, Choice, Product, Projection, activation_number
from inferloom_cuda._shares import Sharing
from inferloom_cuda._sources import Module
from inferloom_cuda._weights import Weights


class Instruction(NamedTuple):
    """Runs as `function(forward, *arguments)`. All its buffers are among the arguments."""

    function: Callable[..., None]
    arguments: tuple[Any, ...]

    @property
    def buffers(self) -> list[Buffer]:
        return list(_buffers_in(self.arguments))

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
    sharings: frozenset[Sharing]


def lower(
    routine: Routine, device: Device, weights: Weights, cache: Cache, approved: Container[Module]
) -> Lowered:
    fusion = Fusion(routine, weights.type_of)
    lowering = _Lowering(routine, fusion, device, weights, cache, approved)
    for group in group_linears(fusion.other_nodes, key=lowering.matrix_key):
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
        sharings=frozenset(lowering.sharings),
    )


def _buffers_in(argument: Any) -> Iterator[Buffer]:
    if isinstance(argument, tuple):
        for member in argument:
            yield from _buffers_in(member)
    elif isinstance(argument, View | Buffer):
        yield argument.buffer if isinstance(argument, View) else argument


class _Lowering:
    def __init__(
        self,
        routine: Routine,
        fusion: Fusion,
        device: Device,
        weights: Weights,
        cache: Cache,
        approved: Container[Module],
    ):
        self.instructions: list[Instruction] = []
        self.sharings: set[Sharing] = set()
        self._fusion, self._device, self._approved = fusion, device, approved
        self._weights, self._cache = weights, cache
        self._views: dict[Value, View] = {}
        self._choices: dict[Value, Choice] = {}
        self._deferred: dict[Value, Node] = {}
        self._unstored: dict[int, NewEntries] = {}
        self._ids: dict[Value, str] = {}
        self._selected: set[Value] = set()
        self._attended_slots: set[int] = set()
        for node in routine.nodes:
            if isinstance(node.op, ops.CachedAttention) and node.op.attention.kind != "cross":
                self._attended_slots.add(node.op.slot)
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
            weights = [each.op.weight for each in group if isinstance(each.op, ops.Linear)]
            for run in self._weights.joinable(weights):
                self._products([group[index] for index in run])
        elif self._may_fuse_into_reader(node):
            self._deferred[node.outputs[0]] = node
        else:
            self._lower(node)

    def view(self, value: Value) -> View:
        if value in self._deferred:
            self._lower(self._deferred.pop(value))
        return self._views[value]

    def _may_fuse_into_reader(self, node: Node) -> bool:
        is_fusable = isinstance(node.op, ops.Linear | ops.Activation | ops.Rope)
        return is_fusable and self._fusion.has_one_reader(node.outputs[0])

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
            case ops.ExpertLinear() if len(inputs) == 2:
                self._multiply(self._new_view(outputs[0]), [node])
            case ops.ExpertLinear():
                products = View.new(
                    inputs[1].width * outputs[0].width, outputs[0] in self._selected
                )
                self._multiply(products, [node])
                self._emit(
                    _experts.sum_products,
                    self._new_view(outputs[0]),
                    products,
                    self.view(inputs[2]),
                )
            case ops.Norm():
                x, tables = self.view(inputs[0]), (constant(op.weight), constant(op.bias))
                self._emit(_rows.normalize, self._new_view(outputs[0]), x, op, tables)
            case ops.Activation():
                if product := self._take(inputs[0], ops.Linear):
                    self._multiply(self._new_view(outputs[0]), [product], activation=node)
                else:
                    self._activate(outputs[0], node, NO_VIEW)
            case ops.Multiply() if node in self._fusion.gates:
                activation, gate, up = self._fusion.gates[node]
                self._multiply(self._new_view(outputs[0]), [gate], up=up, activation=activation)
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
                arguments = (BatchArray.ROWS, op.head_size, Struct(self._rope_arguments(op)))
                self._elementwise("rotate_heads", outputs[0], self.view(inputs[0]), arguments)
            case ops.Attention():
                value_size = 0 if op.is_latent else op.value_head_size
                slot = Slot(kv_heads=op.kv_heads, head_size=op.head_size, value_size=value_size)
                layout = SlotLayout(slot, self._cache.uncached_type, self._cache.uncached_type)
                entries = Entries(layout, Buffer(layout.entry_bytes, selected=False))
                self._attend(
                    outputs[0], inputs[0], op, entries, self._new_entries(slot, *inputs[1:])
                )
            case ops.Store():
                layout = self._cache.layouts[op.slot]
                new_entries = self._new_entries(layout.slot, *inputs)
                if op.slot in self._attended_slots:
                    self._unstored[op.slot] = new_entries
                else:
                    self._emit(_attention.store, Entries(layout), new_entries)
            case ops.CachedAttention():
                entries = Entries(self._cache.layouts[op.slot])
                unstored = (
                    None if op.attention.kind == "cross" else self._unstored.pop(op.slot, None)
                )
                self._attend(outputs[0], inputs[0], op.attention, entries, unstored)
            case ops.Convolution() | ops.Scan():
                self._recur(outputs[0], inputs, op, _recurrence.NO_STATE)
            case ops.Stateful():
                self._recur(outputs[0], inputs, op.op, self._cache.state_offsets[op.state])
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
        self._multiply(out, group)

    def _multiply(
        self,
        out: View,
        group: Sequence[Node],
        *,
        up: Node | None = None,
        activation: Node | None = None,
        residual: View | None = None,
    ) -> None:
        op, (x, *routing), norm = group[0].op, group[0].inputs, NO_NORM
        if (node := self._fusion.norms.get(x)) and isinstance(node.op, ops.Norm):
            x, norm = node.inputs[0], (self._weights.constant(node.op.weight), float(node.op.eps))
        inputs, choice = self.view(x), None
        if isinstance(op, ops.ExpertLinear):
            choice = self._choice(routing[0], op.weight.shape[0])
        product = Product(
            first=self._projection(group),
            up=self._projection([up]) if up else None,
            x=inputs,
            norm=norm,
            choice=choice,
            activation=activation_number(activation.op) if activation else None,
            residual=residual,
            out=out,
        )
        up_sums = View.new(out.width, out.buffer.selected) if up and not choice else None
        self._emit(multiply, product, up_sums, self._approved)

    def _projection(self, group: Sequence[Node]) -> Projection:
        parts = [node.op for node in group if isinstance(node.op, ops.Linear | ops.ExpertLinear)]
        constant, biases = self._weights.constant, None
        if any(op.bias is not None for op in parts):
            rows = [np.zeros(op.weight.row_count) if op.bias is None else op.bias for op in parts]
            biases = np.concatenate(rows, dtype=np.float32)
        scales = parts[0].scale if isinstance(parts[0], ops.ExpertLinear) else None
        matrix = self._weights.matrix([op.weight for op in parts])
        return Projection(matrix, constant(biases), constant(scales))

    def _choice(self, ids: Value, experts: int) -> Choice:
        if ids not in self._choices:
            self._choices[ids] = _experts.new_choice(self.view(ids), experts)
            self._emit(_experts.sort_pairs, self._choices[ids])
        return self._choices[ids]

    def _combine(self, result: Value, left: Value, right: Value, *, is_product: bool) -> None:
        for first, other in ((left, right), (right, left)):
            if is_product and (activation := self._take(first, ops.Activation)):
                self._activate(result, activation, self.view(other))
                return
            if not is_product and (product := self._take(first, ops.Linear)):
                self._multiply(self._new_view(result), [product], residual=self.view(other))
                return
        self._elementwise("combine", result, self.view(left), self.view(right), is_product)

    def _activate(self, result: Value, node: Node, factors: Any) -> None:
        x = self.view(node.inputs[0])
        self._elementwise("activate", result, x, factors, activation_number(node.op))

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

    def _new_entries(self, slot: Slot, k: Value, v: Value | None = None) -> NewEntries:
        keys, rope = self._before_rope(k, slot.head_size)
        values = NO_VIEW if v is None else self.view(v)
        return NewEntries(keys, slot.head_size, values, slot.value_size, rope)

    def _attend(
        self, result: Value, q: Value, op: ops.Attention, entries: Entries, new: NewEntries | None
    ) -> None:
        _attention.check_head_size(op)
        queries, rope = self._before_rope(q, op.head_size)
        constant = self._weights.constant
        tables = constant(op.alibi_slopes), constant(op.relative_bias), constant(op.sinks)
        attention = Attention(op, queries, rope, entries, new, *tables, self._new_view(result))
        layout = entries.layout
        kernels = _attention.tensor_attention_kernels(op, layout.key_type, layout.value_type)
        if kernels in self._approved:
            self.sharings.add(sharing := _attention.sharing_of(op, self._device))
            self._emit(_attention.attend_on_tensor_cores, attention, kernels, sharing)
        else:
            self._emit(_attention.attend_plainly, attention)

    def _before_rope(self, value: Value, head_size: int) -> tuple[View, tuple[Any, ...]]:
        """The heads to read, and the rope that the reader has yet to apply."""
        node = self._deferred.get(value)
        if node and isinstance(node.op, ops.Rope) and node.op.head_size == head_size:
            del self._deferred[value]
            return self.view(node.inputs[0]), self._rope_arguments(node.op)
        return self.view(value), NO_ROPE

    def _rope_arguments(self, op: ops.Rope) -> tuple[Any, ...]:
        frequencies = self._weights.constant(op.frequencies)
        return frequencies, len(op.frequencies), op.pairing == "adjacent", float(op.magnitude)

    def _take(self, value: Value, kind: type) -> Node | None:
        """Take over the deferred op that makes `value`, if it is of this kind."""
        node = self._deferred.get(value)
        return self._deferred.pop(value) if node and isinstance(node.op, kind) else None

    def _new_view(self, value: Value) -> View:
        self._views[value] = View.new(value.width, value in self._selected)
        return self._views[value]

    def _elementwise(self, kernel: str, result: Value, *arguments: Any) -> None:
        self._emit(_rows.elementwise, kernel, self._new_view(result), *arguments)

    def _emit(self, function: Callable[..., None], *arguments: Any) -> None:
        self.instructions.append(Instruction(function, arguments))
