"""Small graphs run straight on a backend, without the engine."""

import contextlib

import numpy as np

from inferloom import Graph, Outputs
from inferloom._graph.planning import STATES, make_plan
from inferloom.backend import Settings
from inferloom.registry import discover
from inferloom.tensor import Tensor
from inferloom.testing._driver import Driver


def given(rows):
    """The value, in a new graph, whose row for token `t` is `rows[t]`."""
    graph = Graph()
    return graph.lookup(graph.tokens, Tensor.from_array("given", rows))


@contextlib.contextmanager
def driving(value, *, backend="cpu", output="states", threads=1, **settings):
    backend = discover().backends[backend]
    plan = make_plan(value.graph, Outputs(context_length=1 << 20, **{output: value}), backend)
    program = backend.compile(plan, Settings(threads=threads, **settings))
    with contextlib.closing(program):
        yield Driver(program, plan)


def evaluate(value, count, **settings):
    """The rows of `value` for the sequence of tokens 0 up to `count`."""
    with driving(value, **settings) as driver:
        return driver.values(STATES, {"only": np.arange(count)})
