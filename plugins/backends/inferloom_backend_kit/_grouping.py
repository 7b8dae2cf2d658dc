"""Finds the matrix products that a backend can run as one."""

from collections.abc import Callable, Hashable, Sequence

from inferloom import Value, ops
from inferloom.backend import Node


def group_linears(
    nodes: Sequence[Node], *, key: Callable[[Node], Hashable] | None = None
) -> list[list[Node]]:
    """Group the `Linear` nodes that read one value, such as q, k and v, or gate and up.

    With `key`, only nodes for which it gives the same result are grouped. Every other node is a
    group of its own. A group stands where its first node stood, which is a valid running order.
    """
    groups: list[list[Node]] = []
    linears: dict[tuple[Value, Hashable], list[Node]] = {}
    for node in nodes:
        group = []
        if isinstance(node.op, ops.Linear):
            group = linears.setdefault((node.inputs[0], key(node) if key else None), [])
        if not group:
            groups.append(group)
        group.append(node)
    return groups
