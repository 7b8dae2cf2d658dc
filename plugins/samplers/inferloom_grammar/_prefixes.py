"""Left-factors a long list of alternatives into a radix tree.

The lexer derives a list by each of its members, so one mask of a flat list costs its length times
the number of ways in which a token can start. In a tree it costs only the branches that are taken.
"""

import bisect
import operator
import os
from collections.abc import Callable, Sequence
from typing import TypeAlias

from inferloom_grammar._expressions import Expr, Op, any_of, sequence, text
from inferloom_grammar._limits import check_time

_FEW_ALTERNATIVES = 16
"""Up to this many stay a flat list."""

_FACTORED = "factored"

Rest: TypeAlias = tuple[Expr, ...]


def factored_parts(expr: Expr, encode: Callable[[str], bytes | None]) -> Sequence[Expr]:
    """The parts to write for `expr`, which may hold lists that are still to be factored.

    `encode` gives a literal's bytes, or None if it cannot be written.
    """
    if expr.op != Op.EITHER or len(expr.parts) <= _FEW_ALTERNATIVES or expr.value is _FACTORED:
        return expr.parts
    with_literal: list[tuple[bytes, Rest]] = []
    by_start: dict[Expr, list[Rest]] = {}
    for start in expr.parts:
        check_time()
        rest: Rest = ()
        while start.op == Op.SEQUENCE:
            start, rest = start.parts[0], start.parts[1:] + rest
        if start.op == Op.TEXT and (literal := encode(start.value)):
            with_literal.append((literal, rest))
        else:
            by_start.setdefault(start, []).append(rest)
    others = [sequence(start, _one_of(rests)) for start, rests in by_start.items()]
    return others + _tree(sorted(with_literal, key=operator.itemgetter(0)))


def _one_of(rests: list[Rest]) -> Expr:
    return any_of(sequence(*rest) for rest in dict.fromkeys(rests))


def _tree(members: list[tuple[bytes, Rest]]) -> list[Expr]:
    """A branch is a span of the sorted members, which share their first `depth` bytes."""
    literals = [literal for literal, _ in members]
    root: list[Expr] = []
    branches = [(0, len(members), 0, root)]
    links = []
    for at, stop, depth, parts in branches:  # grows meanwhile: a tree can be too deep to recurse
        while at < stop:
            if len(literals[at]) == depth:
                end = bisect.bisect_right(literals, literals[at], at, stop)
                parts.append(_one_of([rest for _, rest in members[at:end]]))
                at = end
                continue
            byte_at_depth = operator.itemgetter(depth)
            end = bisect.bisect_right(literals, literals[at][depth], at, stop, key=byte_at_depth)
            if end - at <= _FEW_ALTERNATIVES:
                # A list of their own, which the lexer passes over at once for any other byte.
                leaves = (sequence(text(each[depth:]), *rest) for each, rest in members[at:end])
                parts.append(any_of(leaves))
            else:
                ends = [literals[at][depth:], literals[end - 1][depth:]]
                shared = os.path.commonprefix(ends)  # noqa: RUF071 (these are no paths)
                inner: list[Expr] = []
                branches.append((at, end, depth + len(shared), inner))
                links.append((parts, shared, inner))
            at = end
    for parts, shared, inner in reversed(links):
        branch = Expr(Op.EITHER, tuple(inner), _FACTORED, any(part.nullable for part in inner))
        parts.append(sequence(text(shared), branch))
    return root
