"""Finds the ops of a routine that a product's kernel can do on its way."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from inferloom import Value, ops
from inferloom.backend import Node, Routine
from inferloom.tensor import Tensor, WeightType


class Gate(NamedTuple):
    """`activation(gate(x)) * up(x)`, for two matrices of one type and shape."""

    activation: Node
    gate: Node
    up: Node


class Fusion:
    def __init__(self, routine: Routine, type_of: Callable[[Tensor], WeightType]):
        self._output, self._type_of = routine.output, type_of
        self._makers = {value: node for node in routine.nodes for value in node.outputs}
        self._readers: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in routine.nodes:
            for value in node.inputs:
                self._readers[value].append(node)

        self.gates = {node: gate for node in routine.nodes if (gate := self._gate(node))}
        """By their `Multiply`."""
        self.norms = {node.outputs[0]: node for node in routine.nodes if self._is_fusable(node)}
        """By their result, which only products read."""
        fused = {*self.norms.values(), *(node for gate in self.gates.values() for node in gate)}
        self.other_nodes = [node for node in routine.nodes if node not in fused]

    def has_one_reader(self, value: Value) -> bool:
        return len(self._readers[value]) == 1 and value is not self._output

    def _gate(self, node: Node) -> Gate | None:
        if not isinstance(node.op, ops.Multiply):
            return None
        for first, second in (node.inputs, reversed(node.inputs)):
            activation, up = self._makers[first], self._makers[second]
            if isinstance(activation.op, ops.Activation):
                gate = self._makers[activation.inputs[0]]
                values = (first, second, *activation.inputs)
                if all(map(self.has_one_reader, values)) and self._are_alike(gate, up):
                    return Gate(activation, gate, up)
        return None

    def _are_alike(self, gate: Node, up: Node) -> bool:
        products = ops.Linear, ops.ExpertLinear
        return (
            isinstance(gate.op, products)
            and isinstance(up.op, products)
            and gate.inputs == up.inputs
            and len(gate.inputs) <= 2  # a third would sum the experts' products
            and gate.op.weight.shape == up.op.weight.shape
            and self._type_of(gate.op.weight).name == self._type_of(up.op.weight).name
        )

    def _is_fusable(self, node: Node) -> bool:
        op = node.op
        if not isinstance(op, ops.Norm) or op.kind == "layer" or op.bias is not None:
            return False
        (result,) = node.outputs
        return (
            len(op.weight) == result.width
            and result is not self._output
            and all(
                isinstance(reader.op, ops.Linear | ops.ExpertLinear)
                and reader.op.weight.columns == result.width
                and result not in reader.inputs[1:]
                for reader in self._readers[result]
            )
        )
