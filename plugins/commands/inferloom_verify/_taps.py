"""Records the result of every op, through a backend that wraps another."""

import attrs
import numpy as np

from inferloom import Value, hookimpl, ops
from inferloom.arrays import Floats
from inferloom.backend import Backend, Node, Plan, Program, Routine, Settings

BACKEND = "tapped"


@attrs.frozen(kw_only=True, eq=False)
class Tap:
    """One output of one op."""

    op: ops.AnyOp
    inputs: tuple[Value, ...]
    """Of cached attention, also the keys and values that it reads from the KV cache."""

    output: Value

    is_choice: bool = False
    """Whether the output holds the ids of a router's chosen experts."""

    @property
    def attention(self) -> ops.Attention | None:
        if isinstance(self.op, ops.CachedAttention):
            return self.op.attention
        return self.op if isinstance(self.op, ops.Attention) else None

    def __str__(self) -> str:
        """The op, named by its own tensor or by the last one before it."""
        origin = self.output.origin.removesuffix(".weight")
        match op := self.op:
            case ops.Linear() | ops.Lookup():
                return f"{type(op).__name__.lower()} {origin}"
            case ops.ExpertLinear():
                return f"expert_linear {origin}"
            case ops.Norm():
                return f"{op.kind}_norm {origin}"
            case ops.Activation():
                return f"{op.kind} after {origin}"
            case ops.CachedAttention():
                return f"attention after {origin}"
            case ops.Custom():
                return f"{op.op.name} after {self.inputs[0].origin.removesuffix('.weight')}"
            case _:
                return f"{type(op).__name__.lower()} after {origin}"


@attrs.frozen(kw_only=True, eq=False)
class Choice:
    """The `ids` that a router chose among its `experts`, for every token that it saw."""

    ids: Floats
    experts: int
    groups: int


class Recorder:
    """A plugin that registers the backend `BACKEND`."""

    def __init__(self, backend: Backend):
        self._backend = backend
        self._kept_rows = slice(None)
        self._results: dict[Tap, Floats] = {}
        self._chosen_ids: dict[Tap, list[Floats]] = {}

    @hookimpl
    def inferloom_backends(self) -> list[Backend]:
        features = self._backend.features - {"stages"}  # so that each op is in only one routine
        return [
            attrs.evolve(
                self._backend, name=BACKEND, compile=self._compile, priority=None, features=features
            )
        ]

    def start(self, kept_rows: slice) -> dict[Tap, Floats]:
        """Return the results of the steps to come, filled as they run, in running order."""
        self._kept_rows, self._results, self._chosen_ids = kept_rows, {}, {}
        return self._results

    def choices(self) -> list[Choice]:
        """What each router has chosen since `start`, in running order."""
        return [
            Choice(ids=np.concatenate(steps), experts=tap.inputs[0].width, groups=tap.op.groups)
            for tap, steps in self._chosen_ids.items()
            if isinstance(tap.op, ops.Route)
        ]

    def _compile(self, plan: Plan, settings: Settings) -> Program:
        routines = {name: self._tapped(routine, plan) for name, routine in plan.routines.items()}
        return self._backend.compile(attrs.evolve(plan, routines=routines), settings)

    def _tapped(self, routine: Routine, plan: Plan) -> Routine:
        nodes = []
        for node in routine.nodes:
            nodes.append(node)
            inputs = (*node.inputs, *_cached_inputs(node, routine, plan))
            for value in node.outputs:
                if not value.is_ids:
                    is_choice = isinstance(node.op, ops.Route) and value is node.outputs[0]
                    tap = Tap(op=node.op, inputs=inputs, output=value, is_choice=is_choice)
                    nodes.append(self._recording(tap))
        return attrs.evolve(routine, nodes=tuple(nodes))

    def _recording(self, tap: Tap) -> Node:
        def record(x: Floats) -> Floats:
            # A decoder's rows arrive over several steps.
            if tap.is_choice:
                self._chosen_ids.setdefault(tap, []).append(x.copy())
            earlier = self._results.get(tap, x[:0])
            self._results[tap] = np.concatenate([earlier, x[self._kept_rows]])[self._kept_rows]
            return x

        op = ops.Custom(op=ops.Op(name="tap", compute=record), settings={})
        return Node(op=op, inputs=(tap.output,), outputs=(attrs.evolve(tap.output),))


def _cached_inputs(node: Node, routine: Routine, plan: Plan) -> list[Value]:
    if not isinstance(node.op, ops.CachedAttention):
        return []
    writers = [routine]
    if node.op.attention.kind == "cross":  # the encoder is the routine without an output
        writers = [each for each in plan.routines.values() if each.output is None]
    return [
        value
        for writer in writers
        for store in writer.nodes
        if isinstance(store.op, ops.Store) and store.op.slot == node.op.slot
        for value in store.inputs
    ]
