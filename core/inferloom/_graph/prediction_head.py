"""Adds a model's multi-token prediction head to its graph.

At each position the head takes the token and the model's state at the position before. So its keys
and values depend on nothing later, and the decoder stores them in its own pages as it goes.
"""

from collections.abc import Callable

import attrs

from inferloom import ops
from inferloom._graph.architecture import Outputs
from inferloom._graph.builder import Graph, Node, Value
from inferloom._graph.host_input import host_input
from inferloom.arrays import Floats
from inferloom.errors import PluginError


@attrs.define(kw_only=True)
class StateRelay:
    """What passes through the host, since only the engine knows which rows follow which."""

    shift: Callable[[Floats], Floats] = lambda states: states
    """In the decoder: from the states of a step's rows to those of the positions before them."""

    states: Floats | None = None
    """In the head's own routine: the earlier states that it takes, and then those that it gave."""

    def keep(self, states: Floats) -> Floats:
        self.states = states
        return states


@attrs.frozen(kw_only=True)
class PredictionHead:
    logits: Value
    kept_states: Value
    relay: StateRelay

    earlier_states: Value
    """The head's nodes are those that follow this value's."""

    def opening(self) -> list[Node]:
        """Stands in for the decoder, in the head's own routine."""
        return host_input(self.earlier_states, lambda: self.relay.states)


def add_prediction_head(graph: Graph, outputs: Outputs) -> PredictionHead:
    assert outputs.prediction_head is not None and outputs.states is not None
    relay = StateRelay()
    shift = ops.Op(name="earlier states", compute=lambda states: relay.shift(states))
    earlier = graph.apply(shift, outputs.states)
    first = len(graph.nodes)
    states, logits = outputs.prediction_head(earlier)
    if any(_needs_other_memory(node.op) for node in graph.nodes[first:]):
        raise PluginError("A prediction head may look back only by causal attention, unwindowed.")
    kept = graph.apply(ops.Op(name="predicted states", compute=relay.keep), states)
    return PredictionHead(logits=logits, kept_states=kept, relay=relay, earlier_states=earlier)


def _needs_other_memory(op: ops.AnyOp) -> bool:
    if isinstance(op, ops.Attention):
        return op.kind != "causal" or bool(op.window)
    return isinstance(op, ops.Convolution | ops.Scan)
