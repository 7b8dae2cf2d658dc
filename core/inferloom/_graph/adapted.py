"""Adds variants of a plan's routines, in which each row also goes through its own LoRA adapter.

Adapters are experts, and a row's segment id carries its adapter's number, so a backend needs no op
or input for them. A variant holds the adapters up to some rank, so that a large one slows only the
steps that use it, and steps without any run the plain routine.
"""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from inferloom import ops
from inferloom._adapters.low_rank import LowRank, summed
from inferloom._graph.builder import Node, Value
from inferloom._graph.features import restrict_to
from inferloom.arrays import Bytes, Floats
from inferloom.backend import Backend, Plan, Routine
from inferloom.tensor import F32, Tensor, WeightType

SEGMENTS = 2
"""A row's segment id is this times its adapter's number, plus its own segment."""

_LEAST_RANK = 16

Changes: TypeAlias = Mapping[ops.AnyOp, LowRank]


def variant_name(routine: str, rank: int) -> str:
    return f"{routine}+{rank}"


def variant_rank(changes: Changes) -> int:
    return max(_LEAST_RANK, 1 << (max(each.rank for each in changes.values()) - 1).bit_length())


@attrs.frozen(kw_only=True, slots=False, eq=False)
class Adapters:
    """`changes[n - 1]` are those of adapter `n`."""

    changes: Sequence[Changes]

    half: WeightType
    """How they are stored beside a matrix that is not float32."""

    def added_to(self, plan: Plan, backend: Backend) -> Plan:
        routines = dict(plan.routines)
        for rank in set(map(variant_rank, self.changes)):
            held = [own if variant_rank(own) <= rank else {} for own in self.changes]
            matrices = _Matrices([{}, *held], self.half)
            for name, routine in plan.routines.items():
                nodes = _Variant(routine, matrices).nodes()
                allowed = restrict_to(backend.features, nodes, backend.name)
                routines[variant_name(name, rank)] = attrs.evolve(routine, nodes=tuple(allowed))
        return attrs.evolve(plan, routines=routines)


class _Matrices:
    """One variant's tensors, which its routines share. `changes[0]` is the base model's: none."""

    def __init__(self, changes: Sequence[Changes], half: WeightType):
        self.changed = {op for own in changes for op in own}
        self._changes, self._half = changes, half
        self.router = self._by_segment(np.eye(len(changes), dtype=np.float32))
        self.stacks = functools.cache(self._stacks)
        self.joined = functools.cache(self._joined)
        self.mask = functools.cache(self._mask)
        self.tiled = functools.cache(self._tiled)

    def ranks(self, op: ops.AnyOp) -> tuple[int, ...]:
        return tuple(own[op].rank if op in own else 0 for own in self._changes)

    def _stacks(self, op: ops.Linear) -> tuple[Tensor, Tensor]:
        """Down and up, with a matrix for each adapter."""
        rank, (rows, columns) = max(self.ranks(op)), (op.weight.row_count, op.weight.columns)
        changes = [own.get(op) for own in self._changes]
        downs = _stack([each and each.down for each in changes], rank, columns)
        ups = _stack([each and each.up for each in changes], rows, rank)
        return self._stored(downs, op.weight), self._stored(ups, op.weight)

    def _joined(self, op: ops.Lookup | ops.ExpertLinear) -> tuple[Tensor, Tensor]:
        """Both factors, in the order of their use, with all adapters' ranks side by side."""
        up, down = summed([own[op] for own in self._changes if op in own])
        if isinstance(op, ops.Lookup):
            base, arrays = op.table, (up, down.T)
        else:
            base, arrays = op.weight, (down, up)
        first, second = (self._stored(Tensor.from_array("", each), base) for each in arrays)
        return first, second

    def _mask(self, ranks: tuple[int, ...], times: int) -> Tensor:
        """Keeps, of ranks that lie side by side, those of a row's own adapter."""
        own = np.repeat(np.eye(len(ranks), dtype=np.float32), ranks, axis=1)
        return self._by_segment(np.tile(own, times))

    def _tiled(self, table: Tensor) -> Tensor:
        own = np.minimum(np.arange(SEGMENTS), table.row_count - 1)
        return table.take_rows(np.tile(own, len(self._changes)))

    def _by_segment(self, rows: Floats) -> Tensor:
        return Tensor.from_array("adapters", np.repeat(rows, SEGMENTS, axis=0))

    def _stored(self, tensor: Tensor, base: Tensor) -> Tensor:
        named = attrs.evolve(tensor, name=f"{base.name}.lora")
        return named if base.type == F32 else named.converted(self._half)


def _stack(matrices: Sequence[Floats | None], rows: int, columns: int) -> Tensor:
    """Stack the matrices, each padded with zeros to `[rows, columns]`. None is all zeros."""

    def read(start: int, stop: int) -> Bytes:
        values = np.zeros((stop - start, columns), np.float32)
        for index in range(start // rows, -(-stop // rows)):
            if (matrix := matrices[index]) is not None:
                first = max(start, index * rows)
                part = matrix[first - index * rows : stop - index * rows]
                values[first - start :][: len(part), : part.shape[1]] = part
        return values.view(np.uint8)

    return Tensor(name="", shape=(len(matrices), rows, columns), type=F32, read=read)


class _Variant:
    """Rewrites one routine. Each changed op's result keeps its value, which is now a sum."""

    def __init__(self, routine: Routine, matrices: _Matrices):
        self._routine, self._matrices = routine, matrices
        self._template = routine.nodes[0].outputs[0]
        self._opening: list[Node] = []  # lookups need all rows, so they come first
        self._body: list[Node] = []
        self._segments = self._new(1, is_ids=True)
        self._opening.append(
            Node(op=ops.Input(name="segments"), inputs=(), outputs=(self._segments,))
        )
        self._segment_inputs: set[Value] = set()
        self._is_narrowed = False
        self._looked_up = functools.cache(self._look_up)
        self._narrowed = functools.cache(lambda x: self._add(ops.SelectRows(), [x], x.width))

    def nodes(self) -> list[Node]:
        # Products with one input stay together, and so do their adapters', for a backend to join.
        for is_product, group in itertools.groupby(self._routine.nodes, _input_of_product):
            if is_product:
                self._products(list(group))
            else:
                for node in group:
                    self._other(node)
        return self._opening + self._body

    def _products(self, nodes: Collection[Node]) -> None:
        changed = [node for node in nodes if node.op in self._matrices.changed]
        plain = {node: self._unchanged(node) for node in changed}
        self._body += (node for node in nodes if node not in plain)
        if not changed:
            return
        ids = self._for_rows(self._ids)
        stacks = {node: self._matrices.stacks(node.op) for node in changed}
        thin = {
            node: self._add(ops.ExpertLinear(weight=down), [node.inputs[0], ids], down.shape[1])
            for node, (down, _) in stacks.items()
        }
        wide = {
            node: self._add(ops.ExpertLinear(weight=up), [thin[node], ids], up.shape[1])
            for node, (_, up) in stacks.items()
        }
        for node in changed:
            self._sum(node, plain[node], wide[node])

    def _other(self, node: Node) -> None:
        op = node.op
        if isinstance(op, ops.Input) and op.name == "segments":
            self._segment_inputs.update(node.outputs)
        self._is_narrowed |= isinstance(op, ops.SelectRows)
        is_changed = op in self._matrices.changed
        if isinstance(op, ops.Lookup) and is_changed:
            first, second = self._matrices.joined(op)
            thin = self._add(self._lookup(node, first), node.inputs, first.columns)
            wide = self._add(ops.Linear(weight=second), [self._masked(thin, op)], second.row_count)
            plain = self._add(self._lookup(node, op.table), node.inputs, wide.width)
            self._sum(node, plain, wide)
        elif isinstance(op, ops.Lookup):
            self._body.append(attrs.evolve(node, op=self._lookup(node, op.table)))
        elif isinstance(op, ops.ExpertLinear) and is_changed:
            down, up = self._matrices.joined(op)
            x, ids, *weights = node.inputs
            thin = self._add(ops.ExpertLinear(weight=down), [x, ids], ids.width * up.columns)
            inputs = [self._masked(thin, op), ids, *weights]
            wide = self._add(ops.ExpertLinear(weight=up), inputs, node.outputs[0].width)
            self._sum(node, self._unchanged(node), wide)
        else:
            self._body.append(node)

    @functools.cached_property
    def _ids(self) -> Value:
        logits, outputs = self._looked_up(self._matrices.router), (self._new(1), self._new(1))
        self._opening.append(Node(op=ops.Route(used=1), inputs=(logits,), outputs=outputs))
        return outputs[0]

    def _lookup(self, node: Node, table: Tensor) -> ops.Lookup:
        by_segment = node.inputs[0] in self._segment_inputs
        return ops.Lookup(table=self._matrices.tiled(table) if by_segment else table)

    def _look_up(self, table: Tensor) -> Value:
        rows = self._new(table.columns)
        lookup = Node(op=ops.Lookup(table=table), inputs=(self._segments,), outputs=(rows,))
        self._opening.append(lookup)
        return rows

    def _masked(self, x: Value, op: ops.AnyOp) -> Value:
        ranks = self._matrices.ranks(op)
        mask = self._looked_up(self._matrices.mask(ranks, x.width // sum(ranks)))
        return self._add(ops.Multiply(), [x, self._for_rows(mask)], x.width)

    def _for_rows(self, x: Value) -> Value:
        return self._narrowed(x) if self._is_narrowed else x

    def _unchanged(self, node: Node) -> Value:
        return self._add(node.op, node.inputs, node.outputs[0].width)

    def _sum(self, node: Node, plain: Value, change: Value) -> None:
        self._body.append(Node(op=ops.Add(), inputs=(plain, change), outputs=node.outputs))

    def _add(self, op: ops.AnyOp, inputs: Sequence[Value], width: int) -> Value:
        result = self._new(width)
        self._body.append(Node(op=op, inputs=tuple(inputs), outputs=(result,)))
        return result

    def _new(self, width: int, *, is_ids: bool = False) -> Value:
        return attrs.evolve(self._template, width=width, origin="an adapter", is_ids=is_ids)


def _input_of_product(node: Node) -> Value | None:
    return node.inputs[0] if isinstance(node.op, ops.Linear) else None
