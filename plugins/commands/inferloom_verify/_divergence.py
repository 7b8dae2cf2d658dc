"""Finds the first op at which a model and its reference part, knowing neither's structure.

Every array that the reference computes is recorded. An op agrees if its result is among them,
whatever the order of the values within a token, since layouts of heads differ.
"""

import functools
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from inferloom import Value, ops
from inferloom.arrays import Floats
from inferloom.backend import Backend, Node, Plan, Routine

# Float32 rounding stays below this; the two GELUs, the closest formulas there are, lie above it.
_ROUNDING = 2e-5
_GROWTH_PER_OP = 10
_CANDIDATES = 12
# Beyond this, the reference's nearest array is unrelated and naming it would mislead.
_RELATED = 0.3


@attrs.frozen(eq=False)
class Observation:
    """An array of the reference: `[tokens, width]`, each row sorted."""

    place: str
    rows: Floats

    @functools.cached_property
    def lengths(self) -> NDArray[np.float64]:
        return _lengths(self.rows)


def _lengths(rows: Floats) -> NDArray[np.float64]:
    # In float64, because an attention mask holds the lowest float32 there is.
    return np.asarray(np.linalg.norm(rows.astype(np.float64), axis=1))


@attrs.frozen(kw_only=True)
class Comparison:
    node: Node
    error: float
    nearest: str | None
    agrees: bool

    @property
    def description(self) -> str:
        if self.nearest is None or self.error > _RELATED:
            found = "the reference computes nothing like its result"
        else:
            found = f"its result is off by {self.error:.1e} from {self.nearest}"
        return f"{describe(self.node)}: {found}"


def describe(node: Node) -> str:
    """Name an op as an architecture's author wrote it."""
    origin = node.outputs[0].origin.removesuffix(".weight")
    match op := node.op:
        case ops.Linear() | ops.Lookup():
            return f"{type(op).__name__.lower()} {origin}"
        case ops.Norm():
            return f"{op.kind}_norm {origin}"
        case ops.Activation():
            return f"{op.kind} after {origin}"
        case ops.CachedAttention():
            return f"attention after {origin}"
        case ops.Custom():
            return f"{op.op.name} after {node.inputs[0].origin.removesuffix('.weight')}"
        case _:
            return f"{type(op).__name__.lower()} after {origin}"


def tapped(backend: Backend, results: list[tuple[Node, Floats]]) -> Backend:
    """Wrap a backend so that each op's result is appended to `results`."""

    def tap(node: Node, value: Value) -> Node:
        def record(x: Floats) -> Floats:
            results.append((attrs.evolve(node, outputs=(value,)), x))
            return x

        op = ops.Custom(op=ops.Op(name="tap", compute=record), settings={})
        return Node(op=op, inputs=(value,), outputs=(attrs.evolve(value),))

    def with_taps(routine: Routine) -> Routine:
        nodes = []
        for node in routine.nodes:
            nodes += [node, *(tap(node, value) for value in node.outputs if not value.is_ids)]
        return attrs.evolve(routine, nodes=tuple(nodes))

    def tapped_plan(plan: Plan) -> Plan:
        return attrs.evolve(plan, routines={k: with_taps(v) for k, v in plan.routines.items()})

    return Backend(
        name="tapped", compile=lambda plan, settings: backend.compile(tapped_plan(plan), settings)
    )


def first_divergence(
    results: Sequence[tuple[Node, Floats]], observations: Sequence[Observation]
) -> Comparison | None:
    by_width: dict[int, list[Observation]] = {}
    for observation in observations:
        by_width.setdefault(observation.rows.shape[1], []).append(observation)

    comparisons = []
    worst_so_far = 0.0
    for node, result in results:
        error, nearest = _nearest(result, by_width.get(result.shape[1], []))
        agrees = error <= max(_ROUNDING, _GROWTH_PER_OP * min(worst_so_far, _ROUNDING))
        worst_so_far = max(worst_so_far, error) if agrees else worst_so_far
        comparisons.append(Comparison(node=node, error=error, nearest=nearest, agrees=agrees))

    excused = _excused(comparisons)
    wrong = (c for c in comparisons if not c.agrees and c.node.outputs[0] not in excused)
    return next(wrong, None)


def _nearest(result: Floats, candidates: Sequence[Observation]) -> tuple[float, str | None]:
    ours = Observation("", np.sort(result, axis=1))
    count = len(result)
    # A reranker keeps only its first row once attention is over.
    fitting = [each for each in candidates if len(each.rows) == count or count == 1]
    fitting.sort(key=lambda each: float(np.abs(each.lengths[:count] - ours.lengths).sum()))
    errors = [
        (_relative_error(ours, each.rows[:count]), each.place) for each in fitting[:_CANDIDATES]
    ]
    return min(errors, key=lambda pair: pair[0], default=(np.inf, None))


def _relative_error(ours: Observation, theirs: Floats) -> float:
    errors = _lengths(ours.rows - theirs) / np.maximum(ours.lengths, 1e-30)
    return float(np.nan_to_num(errors, nan=np.inf).mean())


def _excused(comparisons: Sequence[Comparison]) -> set[Value]:
    """A result may be one that the reference never forms, if what is made from it agrees."""
    sums = {each.node.outputs[0] for each in comparisons if isinstance(each.node.op, ops.Add)}
    excused: set[Value] = set()
    for each in reversed(comparisons):
        (output,) = each.node.outputs
        if each.agrees or output in excused:
            # A small term can be wrong and leave its sum as good as right.
            excused.update(x for x in each.node.inputs if output not in sums or x in sums)
    return excused
