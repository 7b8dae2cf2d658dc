"""The symbolic values that an architecture computes with. Shapes are checked as it goes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs
import numpy as np

from inferloom import ops
from inferloom._checkpoint.weights import Weights
from inferloom._fields import whole
from inferloom._graph import constants
from inferloom._graph.constants import Constant
from inferloom._graph.op_checks import checked_attention, checked_route
from inferloom.errors import ModelFileError, PluginError, suggest
from inferloom.tensor import Tensor


@attrs.frozen(kw_only=True, eq=False)
class Value:
    """A `[tokens, width]` array that will exist when the graph runs.

    `+` and `*` take another value, a number or a constant row, which may be a tensor. `origin`
    names the tensor that the value last went through, for messages.
    """

    graph: "Graph" = attrs.field(repr=False)
    width: int = attrs.field(converter=whole)
    origin: str
    is_ids: bool = False

    __array_ufunc__ = None  # so that `array * value` reaches __rmul__

    def __add__(self, other: "Value | Constant") -> "Value":
        if isinstance(other, Value):
            return self.graph._elementwise(ops.Add(), self, other)
        return self.graph._affine(self, scale=1.0, shift=other)

    def __mul__(self, other: "Value | Constant") -> "Value":
        if isinstance(other, Value):
            return self.graph._elementwise(ops.Multiply(), self, other)
        return self.graph._affine(self, scale=other, shift=0.0)

    __radd__ = __add__
    __rmul__ = __mul__


@attrs.frozen(kw_only=True, eq=False)
class Routing:
    """Which of `experts` each token goes to, and with what weights."""

    experts: int
    weights: Value
    _ids: Value


@attrs.frozen(kw_only=True, eq=False)
class Node:
    op: ops.AnyOp
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


class Graph:
    """Records the ops that an architecture applies.

    `tokens`, `positions` and `segments` are the inputs; an encoder and a decoder each see their
    own through them. `context` is the length that the user asked for, or None.
    """

    def __init__(self, *, context: int | None = None, plugin_ops: Mapping[str, ops.Op] = {}):
        self.context = context
        self.nodes: list[Node] = []
        self._plugin_ops = plugin_ops
        self.tokens = self._input("tokens")
        self.positions = self._input("positions")
        self.segments = self._input("segments")

    def lookup(self, ids: Value, table: Weights | Tensor) -> Value:
        tensor = constants.matrix(table)
        if not ids.is_ids:
            raise PluginError(f"{tensor.name} must be indexed by tokens, positions or segments.")
        rows = self._record(ops.Lookup(table=tensor), [ids], tensor.columns, tensor.name)
        scale = constants.scale(table)
        return rows if scale is None else rows * scale

    def linear(self, x: Value, weights: Weights | Tensor) -> Value:
        """Multiply by the matrix, then apply its scale and its bias if the checkpoint has them."""
        weight = constants.matrix(weights)
        _expect_width(x, weight.columns, f"{weight.name} {list(weight.shape)}")
        scale, bias = constants.scale(weights), constants.bias(weights, weight.row_count)
        op = ops.Linear(weight=weight, bias=bias if scale is None else None)
        product = self._record(op, [x], weight.row_count, weight.name)
        if scale is None:
            return product
        return self._affine(product, scale=scale, shift=0.0 if bias is None else bias)

    def route(self, logits: Value, route: ops.Route) -> Routing:
        """Choose each token's experts from a router's logits, of which each expert has one."""
        op = checked_route(route, logits.width, logits.origin)
        ids, weights = self._record_several(op, [logits], [op.used] * 2, logits.origin)
        return Routing(experts=logits.width, ids=ids, weights=weights)

    def expert_linear(
        self, x: Value, weights: Weights | Tensor, routing: Routing, *, summed: bool = False
    ) -> Value:
        """Multiply by each chosen expert's matrix. `x` is one row for them all, or a part for each.

        The products lie side by side, or if `summed` are added up with the routing's weights.
        """
        ids, experts = routing._ids, routing.experts
        weight = constants.stack(weights, experts, ids.origin)
        _, rows, columns = weight.shape
        if x.width != ids.width * columns:
            _expect_width(x, columns, f"{weight.name} {list(weight.shape)}")
        scale, bias = constants.scale(weights, experts), constants.bias(weights, experts, rows)
        op = ops.ExpertLinear(weight=weight, scale=scale, bias=bias)
        if summed:
            _expect_width(routing.weights, ids.width, f"weighting {ids.width} experts")
            return self._record(op, [x, ids, routing.weights], rows, weight.name)
        return self._record(op, [x, ids], ids.width * rows, weight.name)

    def rms_norm(
        self, x: Value, weights: Weights | Tensor, eps: float, *, head_size: int | None = None
    ) -> Value:
        """Normalise the whole row, or each head of `head_size` values."""
        return self._norm("rms", x, weights, eps, head_size or x.width)

    def layer_norm(
        self, x: Value, weights: Weights | Tensor, eps: float, *, head_size: int | None = None
    ) -> Value:
        return self._norm("layer", x, weights, eps, head_size or x.width)

    def silu(self, x: Value) -> Value:
        return self._activation("silu", x)

    def relu(self, x: Value) -> Value:
        return self._activation("relu", x)

    def tanh(self, x: Value) -> Value:
        return self._activation("tanh", x)

    def sigmoid(self, x: Value) -> Value:
        return self._activation("sigmoid", x)

    def softplus(self, x: Value) -> Value:
        return self._activation("softplus", x)

    def exp(self, x: Value) -> Value:
        return self._activation("exp", x)

    def gelu_erf(self, x: Value) -> Value:
        return self._activation("gelu_erf", x)

    def gelu_tanh(self, x: Value) -> Value:
        return self._activation("gelu_tanh", x)

    def clamp(self, x: Value, low: float = -math.inf, high: float = math.inf) -> Value:
        if not low <= high:
            raise ModelFileError(f"The values of {x.origin} cannot lie from {low} to {high}.")
        return self._record(ops.Clamp(low=float(low), high=float(high)), [x], x.width, x.origin)

    def repeat(self, x: Value, times: int) -> Value:
        """Repeat each value in place: `a, b` becomes `a, a, b, b`."""
        if times < 1:
            raise ModelFileError(f"The values of {x.origin} cannot be repeated {times} times.")
        return self._record(ops.Repeat(times=times), [x], x.width * times, x.origin)

    def split(self, x: Value, widths: Sequence[int]) -> list[Value]:
        """Cut the columns into consecutive pieces."""
        _expect_width(x, sum(widths), f"a split into {list(widths)}")
        return [
            self._record(ops.Slice(start=stop - width, stop=stop), [x], width, x.origin)
            for width, stop in zip(widths, itertools.accumulate(widths), strict=True)
        ]

    def concatenate(self, *parts: Value, heads: int = 1) -> Value:
        """Join the columns, or with `heads` those of each head."""
        for part in parts:
            if heads < 1 or part.width % heads:
                raise ModelFileError(
                    f"The {part.width} values of {part.origin} cannot form {heads} equal heads."
                )
        width = sum(part.width for part in parts)
        return self._record(ops.Concatenate(heads=heads), parts, width, parts[0].origin)

    def rope(self, x: Value, rope: ops.Rope) -> Value:
        _expect_whole_heads(x, rope.head_size)
        frequencies = np.ascontiguousarray(rope.frequencies, np.float32)
        if not 0 < 2 * len(frequencies) <= rope.head_size or not np.isfinite(frequencies).all():
            raise ModelFileError(
                f"Rope needs 1 to {rope.head_size // 2} finite frequencies for heads of "
                f"{rope.head_size}; the model's settings give {frequencies!s:.80}."
            )
        return self._record(attrs.evolve(rope, frequencies=frequencies), [x], x.width, x.origin)

    def attention(self, q: Value, k: Value, v: Value | None, attention: ops.Attention) -> Value:
        """`v` is None for latent attention. Layers given the same `k` and `v` share one cache."""
        op = checked_attention(attention)
        if (v is None) != op.is_latent:
            raise PluginError("Attention takes values unless it is latent, and then it takes none.")
        inputs = [q, k] if v is None else [q, k, v]
        counts = (op.heads, op.kv_heads, op.kv_heads)
        sizes = (op.head_size, op.head_size, op.value_head_size)
        for x, count, size in zip(inputs, counts, sizes, strict=False):
            _expect_width(x, count * size, f"attention with {count} heads of {size}")
        return self._record(op, inputs, op.heads * op.value_head_size, q.origin)

    def convolve(self, x: Value, weights: Weights | Tensor) -> Value:
        """Mix each column with its last few rows, by a weight `[width, taps]` and its bias."""
        tensor = constants.weight(weights)
        _expect_width(x, tensor.row_count, f"{tensor.name} {list(tensor.shape)}")
        if tensor.columns < 2:
            raise ModelFileError(f"{tensor.name} has one tap; a convolution needs at least two.")
        taps = tensor.to_numpy().reshape(x.width, tensor.columns)
        op = ops.Convolution(weight=taps, bias=constants.bias(weights, x.width))
        return self._record(op, [x], x.width, tensor.name)

    def scan(
        self, q: Value, k: Value, v: Value, log_decay: Value, rate: Value, scan: ops.Scan
    ) -> Value:
        if scan.heads % scan.key_heads:
            raise ModelFileError(f"{scan.heads} heads cannot share {scan.key_heads} keys evenly.")
        keys, values = (scan.key_heads, scan.key_size), (scan.heads, scan.value_size)
        inputs, sizes = [q, k, v, log_decay, rate], [keys, keys, values, *[(scan.heads, 1)] * 2]
        for x, (count, size) in zip(inputs, sizes, strict=True):
            _expect_width(x, count * size, f"a scan with {count} heads of {size}")
        return self._record(scan, inputs, v.width, v.origin)

    def apply(self, op: ops.Op | str, *inputs: Value, **settings: Any) -> Any:
        """Apply a plugin's op. Returns a value, or a tuple of them if the op has several."""
        if isinstance(op, str):
            if op not in self._plugin_ops:
                raise PluginError(f"No op is named {op!r}.{suggest(op, self._plugin_ops)}")
            op = self._plugin_ops[op]
        widths = op.width(*(x.width for x in inputs), **settings)
        custom = ops.Custom(op=op, settings=settings)
        if not isinstance(widths, Sequence):
            return self._record(custom, inputs, widths, op.name)
        return self._record_several(custom, inputs, widths, op.name)

    def table_rows(self, ids: Value) -> int | None:
        """The size of the smallest table that an input indexes, if it indexes any."""
        lookups = (node.op for node in self.nodes if node.inputs == (ids,))
        return min(
            (op.table.row_count for op in lookups if isinstance(op, ops.Lookup)), default=None
        )

    def _input(self, name: Literal["tokens", "positions", "segments"]) -> Value:
        value = Value(graph=self, width=1, origin=name, is_ids=True)
        self.nodes.append(Node(op=ops.Input(name=name), inputs=(), outputs=(value,)))
        return value

    def _norm(
        self,
        kind: Literal["rms", "layer"],
        x: Value,
        weights: Weights | Tensor,
        eps: float,
        size: int,
    ) -> Value:
        tensor = constants.weight(weights)
        _expect_whole_heads(x, size)
        if eps < 0:
            raise ModelFileError(f"The epsilon of {tensor.name} is negative: {eps}.")
        gains, bias = constants.array(tensor, size), constants.bias(weights, size)
        op = ops.Norm(kind=kind, weight=gains, bias=bias, eps=eps)
        return self._record(op, [x], x.width, tensor.name)

    def _activation(self, kind: ops.ActivationKind, x: Value) -> Value:
        return self._record(ops.Activation(kind=kind), [x], x.width, x.origin)

    def _elementwise(self, op: ops.Add | ops.Multiply, left: Value, right: Value) -> Value:
        _expect_width(right, left.width, f"combining it with the result of {left.origin}")
        return self._record(op, [left, right], left.width, right.origin)

    def _affine(self, x: Value, *, scale: Constant, shift: Constant) -> Value:
        rows = [constants.row(constant) for constant in (scale, shift)]
        for row in rows:
            if len(row) != 1:
                _expect_width(x, len(row), "a constant row")
        scales, shifts = (np.broadcast_to(row, x.width).copy() for row in rows)
        if (scales == 1).all() and not shifts.any():
            return x
        return self._record(ops.Affine(scale=scales, shift=shifts), [x], x.width, x.origin)

    def _record(self, op: ops.AnyOp, inputs: Sequence[Value], width: int, origin: str) -> Value:
        return self._record_several(op, inputs, [width], origin)[0]

    def _record_several(
        self, op: ops.AnyOp, inputs: Sequence[Value], widths: Sequence[int], origin: str
    ) -> tuple[Value, ...]:
        for x in inputs:
            if x.is_ids and not isinstance(op, ops.Lookup):
                raise PluginError(f"{x.origin} holds ids, which only a lookup can take.")
        outputs = tuple(Value(graph=self, width=width, origin=origin) for width in widths)
        self.nodes.append(Node(op=op, inputs=tuple(inputs), outputs=outputs))
        return outputs


def _expect_width(x: Value, width: int, purpose: str) -> None:
    if x.width != width:
        raise ModelFileError(
            f"The model's shapes disagree: {x.origin} gives {x.width} values a token, "
            f"but {purpose} needs {width}."
        )


def _expect_whole_heads(x: Value, head_size: int) -> None:
    if x.width % head_size:
        raise ModelFileError(
            f"The model's shapes disagree: {x.origin} gives {x.width} values a token, "
            f"which is no whole number of heads of {head_size}."
        )
