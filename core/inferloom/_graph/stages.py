"""Cuts the routines that take whole sequences into stages of a few blocks.

A long text then runs as several steps, and other requests get their turn between them. The hidden
states that one stage leaves enter the next through the host.
"""

from collections.abc import Sequence

import attrs

from inferloom import ops
from inferloom._graph.builder import Node, Value
from inferloom._graph.host_input import host_input
from inferloom._graph.planning import DECODER, PREDICTION, PREFILL
from inferloom.arrays import Floats
from inferloom.backend import Plan, Routine

# Each cut costs a few copies of the values. With this many, a stage of a deep model is under a
# tenth of the whole.
_MAX_STAGES = 16


@attrs.define(kw_only=True)
class Stages:
    counts: dict[str, int] = attrs.field(factory=dict)
    """For each routine that has stages."""

    hidden_states: Floats | None = None
    """The input of the stage that is about to run, which the engine puts here."""


def stage_name(routine: str, number: int) -> str:
    return f"{routine}/{number}"


def with_stages(plan: Plan, stages: Stages) -> Plan:
    """Add the stages as routines of their own, and record them in `stages`."""
    routines = dict(plan.routines)
    for name, routine in plan.routines.items():
        cuts = [] if name in (DECODER, PREFILL, PREDICTION) else _cuts(routine.nodes)
        if cuts:
            stages.counts[name] = len(cuts) + 1
            for number, stage in enumerate(_cut_up(routine, cuts, stages)):
                routines[stage_name(name, number)] = stage
    return attrs.evolve(plan, routines=routines)


def _cuts(nodes: Sequence[Node]) -> list[tuple[int, Value]]:
    """Places between blocks, where the residual stream alone is live, with its value there."""
    last_use = {value: index for index, node in enumerate(nodes) for value in node.inputs}
    live: set[Value] = set()
    cuts: list[tuple[int, Value]] = []
    candidate, has_product = None, False
    for index, node in enumerate(nodes):
        if isinstance(node.op, ops.SelectRows | ops.Store):
            break  # what follows is only for the last stage
        if len(live) == 1 and has_product:
            candidate = index, next(iter(live))
        if isinstance(node.op, ops.Linear):
            cuts += [candidate] if candidate else []
            candidate, has_product = None, True
        live = {
            value
            for value in (*live, *node.outputs)
            if not value.is_ids and last_use.get(value, -1) > index
        }
    every = -(-(len(cuts) + 1) // _MAX_STAGES)
    return cuts[every - 1 :: every]


def _cut_up(routine: Routine, cuts: list[tuple[int, Value]], stages: Stages) -> list[Routine]:
    inputs = [node for node in routine.nodes if isinstance(node.op, ops.Input)]
    parts, opening, start = [], list[Node](), 0
    for stop, value in cuts:
        output = attrs.evolve(value)
        closing = Node(op=ops.SelectRows(), inputs=(value,), outputs=(output,))
        parts.append(Routine(nodes=(*opening, *routine.nodes[start:stop], closing), output=output))
        opening, start = [*inputs, *host_input(value, lambda: stages.hidden_states)], stop
    return [*parts, Routine(nodes=(*opening, *routine.nodes[start:]), output=routine.output)]
