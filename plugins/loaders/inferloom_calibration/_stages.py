"""Cuts a model's graph before each new matrix, so that it can be run a stage at a time."""

from collections.abc import Iterable, Sequence

import attrs

from inferloom import Graph, Outputs, Tensor, Value, ops
from inferloom.backend import Node
from inferloom_calibration._late_weights import Matrix, matrices_behind


@attrs.frozen(kw_only=True, eq=False)
class Stage:
    nodes: list[Node]

    taken: list[Value]
    """What it reads of earlier stages."""

    given: list[Value]
    """What later stages read of it."""

    live: set[Value]
    """All that is still needed after it."""

    first_uses: list[Node]
    """Products with matrices that no earlier product had. It starts with one of them, and the
    others have the same inputs, though they may lie in later stages."""

    @property
    def matrices(self) -> set[Matrix]:
        return {matrix for node in self.nodes for matrix in matrices_of(node)}


def weight_of(node: Node) -> Tensor | None:
    if isinstance(node.op, ops.Lookup):
        return node.op.table
    return node.op.weight if isinstance(node.op, ops.Linear | ops.ExpertLinear) else None


def matrices_of(node: Node) -> list[Matrix]:
    weight = weight_of(node)
    return [] if weight is None else matrices_behind(weight)


def main_output(outputs: Outputs) -> Value:
    head = outputs.classifier.logits if outputs.classifier else None
    value = outputs.logits or outputs.states or head or outputs.relevance
    assert value is not None
    return value


def cut_into_stages(graph: Graph, outputs: Outputs) -> list[Stage]:
    """The last stage gives `main_output`."""
    heads = [outputs.relevance, outputs.classifier.logits if outputs.classifier else None]
    result = main_output(outputs)
    nodes = _ancestors(graph.nodes, [result, *filter(None, heads)])
    nodes = [node for node in _as_one_text(nodes, graph) if not isinstance(node.op, ops.Input)]
    first_uses = {0: list[Node]()} | _first_uses(nodes)
    last_use = {value: index for index, node in enumerate(nodes) for value in node.inputs}
    last_use[result] = len(nodes)
    stages, live = [], set[Value]()
    for start, stop in zip(first_uses, [*list(first_uses)[1:], len(nodes)], strict=True):
        own = nodes[start:stop]
        taken = list(dict.fromkeys(x for node in own for x in node.inputs if x in live))
        given = [y for node in own for y in node.outputs if last_use.get(y, 0) >= stop]
        live = {value for value in (*live, *given) if last_use[value] >= stop}
        stages.append(
            Stage(nodes=own, taken=taken, given=given, live=live, first_uses=first_uses[start])
        )
    return stages


def _first_uses(nodes: Sequence[Node]) -> dict[int, list[Node]]:
    products = [(i, node) for i, node in enumerate(nodes) if not isinstance(node.op, ops.Lookup)]
    by_inputs: dict[tuple[Value, ...], list[Node]] = {}
    for _, node in products:
        if matrices_of(node):
            by_inputs.setdefault(node.inputs, []).append(node)
    found, seen = {}, set[Matrix]()
    for index, node in products:
        if not seen.issuperset(matrices_of(node)):
            found[index] = [
                n for n in by_inputs[node.inputs] if not seen.issuperset(matrices_of(n))
            ]
            seen.update(matrix for each in found[index] for matrix in matrices_of(each))
    return found


def _ancestors(nodes: Sequence[Node], results: Iterable[Value]) -> list[Node]:
    wanted, kept = set(results), []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            kept.append(node)
            wanted.update(node.inputs)
    return kept[::-1]


def _as_one_text(nodes: list[Node], graph: Graph) -> list[Node]:
    """An encoder-decoder repeats its input. The decoder's tokens come as the segments."""
    crossing = {n: n.op for n in nodes if isinstance(n.op, ops.Attention) and n.op.kind == "cross"}
    if not crossing:
        return nodes
    encoder = set(_ancestors(nodes, [value for node in crossing for value in node.inputs[1:]]))

    def rewritten(node: Node) -> Node:
        if node in crossing:
            op = attrs.evolve(
                crossing[node],
                kind="bidirectional",
                window=None,
                alibi_slopes=None,
                relative_bias=None,
            )
            return attrs.evolve(node, op=op)
        if node not in encoder and node.inputs == (graph.tokens,):
            return attrs.evolve(node, inputs=(graph.segments,))
        return node

    return list(map(rewritten, nodes))
