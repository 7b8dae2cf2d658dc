"""Lets two backends run a mixture of experts without diverging at a near tie.

Rounding decides between experts that rank almost alike, and either choice is right. But the results
then differ by far more than rounding, the more so the fewer experts a token uses.
"""

import collections
import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import attrs
import numpy as np

from inferloom import ops
from inferloom.arrays import Floats
from inferloom.backend import Backend, Node, Plan, Program, Routine, Settings
from inferloom.testing._trial import Trial, assert_close

_Router: TypeAlias = tuple[str, int, str]
"""The name of a routine, how many routers come before this one in it, and its tensor."""


@attrs.define
class _Seen:
    """A router's logits, and the ids that it takes from them, row by row."""

    logits: list[Floats] = attrs.Factory(list)
    ids: list[Floats] = attrs.Factory(list)


class SharedRouters:
    """The reference runs first. The other backend then chooses from the reference's logits."""

    def __init__(self) -> None:
        self._expected: dict[_Router, _Seen] = collections.defaultdict(_Seen)
        self._actual: dict[_Router, _Seen] = collections.defaultdict(_Seen)

    def joining(self, trial: Trial) -> Trial:
        joined = copy.copy(trial)
        joined.reference = _with_hook(trial.reference, self._lead)
        joined.backend = _with_hook(trial.backend, self._follow)
        return joined

    def check_logits(self, tolerance: float) -> None:
        """The backend's own logits reach no result, so they are compared here."""
        for router, expected in self._expected.items():
            actual, rows = np.array(self._actual[router].logits), np.array(expected.logits)
            # A row of a few logits is short by chance at times, and its rounding is no smaller.
            usual = float(np.median(np.linalg.norm(rows, axis=1)))
            assert_close(actual, rows, tolerance, f"The router {router[-1]}", least_length=usual)

    def met_near_tie(self) -> bool:
        """Whether the backend would have chosen otherwise from its own logits."""
        return any(
            not np.array_equal(self._actual[router].ids, expected.ids)
            for router, expected in self._expected.items()
        )

    def _lead(self, router: _Router, logits: Floats, ids: Floats) -> Floats:
        self._expected[router].logits.extend(logits.copy())
        self._expected[router].ids.extend(ids.copy())
        return logits

    def _follow(self, router: _Router, logits: Floats, ids: Floats) -> Floats:
        seen = self._actual[router]
        first = len(seen.logits)
        seen.logits.extend(logits.copy())
        seen.ids.extend(ids.copy())
        return np.array(self._expected[router].logits[first : len(seen.logits)], np.float32)


def _with_hook(backend: Backend, hook: Callable[[_Router, Floats, Floats], Floats]) -> Backend:
    """Route twice: once to show `hook` the choice, and then from the logits that it returns."""

    def hooked(name: str, routine: Routine) -> Routine:
        nodes, numbers = [], itertools.count()
        for node in routine.nodes:
            if isinstance(node.op, ops.Route):
                (own,) = node.inputs
                ids, weights, shared = map(attrs.evolve, (*node.outputs, own))
                router = (name, next(numbers), own.origin)
                op = ops.Op(name="router", compute=partial(hook, router))
                nodes += [
                    attrs.evolve(node, outputs=(ids, weights)),
                    Node(op=ops.Custom(op=op, settings={}), inputs=(own, ids), outputs=(shared,)),
                ]
                node = attrs.evolve(node, inputs=(shared,))
            nodes.append(node)
        return attrs.evolve(routine, nodes=tuple(nodes))

    def compile_hooked(plan: Plan, settings: Settings) -> Program:
        routines = {name: hooked(name, routine) for name, routine in plan.routines.items()}
        return backend.compile(attrs.evolve(plan, routines=routines), settings)

    return attrs.evolve(backend, compile=compile_hooked)
