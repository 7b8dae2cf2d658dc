"""Rewrites of a routine, and buffer planning, for backends to share."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import attrs

from inferloom import ops
from inferloom._graph.builder import Node, Value

Key = TypeVar("Key", bound=Hashable)


def group_linears(nodes: Sequence[Node]) -> list[list[Node]]:
    """Put each node in a group of its own, but join linears of one input at the first of them.

    That gathers q, k and v, and gate and up. The groups are in a valid running order.
    """
    groups: list[list[Node]] = []
    by_input: dict[Value, list[Node]] = {}
    for node in nodes:
        group = by_input.setdefault(node.inputs[0], []) if isinstance(node.op, ops.Linear) else []
        if not group:
            groups.append(group)
        group.append(node)
    return groups


@attrs.frozen(kw_only=True)
class Lifetime:
    """A buffer of `size` is needed from moment `first` to moment `last`, both included."""

    size: int
    first: int
    last: int


def assign_offsets(lifetimes: Mapping[Key, Lifetime]) -> dict[Key, int]:
    """Place buffers in one arena, each in the lowest gap among those that it lives beside."""
    offsets: dict[Key, int] = {}
    live: list[tuple[int, int, int]] = []  # start, stop, last moment
    for key, lifetime in sorted(lifetimes.items(), key=lambda item: item[1].first):
        live = sorted(buffer for buffer in live if buffer[2] >= lifetime.first)
        offset = 0
        for start, stop, _ in live:
            if offset + lifetime.size <= start:
                break
            offset = stop
        offsets[key] = offset
        live.append((offset, offset + lifetime.size, lifetime.last))
    return offsets
