import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from inferloom import Graph, Tensor
from inferloom_backend_kit import Lifetime, assign_offsets, group_linears


def test_linears_of_one_input_are_joined_across_other_ops():
    graph, matrix = Graph(), Tensor.from_array("w", np.eye(4))
    x = graph.lookup(graph.tokens, matrix)
    gate = graph.linear(x, matrix)
    activated = graph.silu(gate)
    up = graph.linear(x, matrix)
    down = graph.linear(activated, matrix)
    groups = [[node.outputs[0] for node in group] for group in group_linears(graph.nodes)]
    assert groups[-4:] == [[x], [gate, up], [activated], [down]]


def test_a_key_keeps_unlike_linears_apart():
    graph = Graph()
    x = graph.lookup(graph.tokens, Tensor.from_array("table", np.eye(4)))
    q, k, v = (graph.linear(x, Tensor.from_array("w", np.ones((rows, 4)))) for rows in (2, 3, 2))
    groups = group_linears(graph.nodes, key=lambda node: node.outputs[0].width)
    assert [[node.outputs[0] for node in group] for group in groups[-2:]] == [[q, v], [k]]


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9), st.integers(0, 4)), max_size=20))
def test_buffers_that_live_together_never_overlap(buffers):
    lifetimes = [Lifetime(size=size, first=at, last=at + span) for size, at, span in buffers]
    offsets = assign_offsets(dict(enumerate(lifetimes)))
    for (i, a), (j, b) in itertools.combinations(enumerate(lifetimes), 2):
        if a.first <= b.last and b.first <= a.last:
            assert offsets[i] + a.size <= offsets[j] or offsets[j] + b.size <= offsets[i]


def test_a_chain_of_any_length_takes_two_buffers():
    chain = {step: Lifetime(size=64, first=step, last=step + 1) for step in range(50)}
    assert set(assign_offsets(chain).values()) == {0, 64}
