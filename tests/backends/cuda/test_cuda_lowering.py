"""Whatever the graph, fusing its ops and reusing its buffers changes no result."""

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from inferloom import Attention, Graph, Rope, Tensor
from inferloom._graph.planning import DECODER
from inferloom.registry import discover
from inferloom.testing._trial import Trial, as_logits

WIDTH = 32
ROPE = Rope(head_size=16, frequencies=np.full(8, 0.3, np.float32), pairing="halves")


def matrix(trial, type_name):
    values = Tensor.from_array("matrix", trial.normal(WIDTH, WIDTH, scale=WIDTH**-0.5))
    return values.converted(discover().weight_types[type_name])


OPS = {
    "float product": lambda t, g, x, y: g.linear(x, matrix(t, "F32")),
    "quantized product": lambda t, g, x, y: g.linear(x, matrix(t, "Q8_0")),
    "norm": lambda t, g, x, y: g.rms_norm(x, Tensor.from_array("norm", np.ones(WIDTH)), 1.0),
    "activation": lambda t, g, x, y: g.tanh(x),
    "sum": lambda t, g, x, y: x + y,
    "gate": lambda t, g, x, y: g.tanh(x) * y,
    "gated products": lambda t, g, x, y: (
        g.tanh(g.linear(x, matrix(t, "F16"))) * g.linear(x, matrix(t, "F16"))
    ),
    "aligned slice": lambda t, g, x, y: g.split(g.concatenate(x, y), [8, WIDTH, 24])[1],
    "unaligned slice": lambda t, g, x, y: g.split(g.concatenate(x, y), [5, WIDTH, 27])[1],
    "attention": lambda t, g, x, y: g.attention(
        g.rope(x, ROPE), g.rope(y, ROPE), y, Attention(heads=2, kv_heads=2, head_size=16, scale=0.1)
    ),
}
# An op, and how far back its two inputs were made.
steps = st.tuples(st.sampled_from(list(OPS)), st.integers(1, 3), st.integers(1, 5))


@settings(suppress_health_check=list(HealthCheck))  # one emulated GPU serves all examples
@given(st.lists(steps, min_size=4, max_size=14))
def test_random_graphs(gpu, graph_steps):
    trial = Trial("cuda", discover(), device=None, threads=1)
    g = Graph()
    values = [trial.random_input(g, WIDTH) for _ in range(2)]
    for name, *distances in graph_steps:
        values.append(OPS[name](trial, g, *(values[-d % len(values)] for d in distances)))
    output = g.concatenate(values[-1], values[-2], values[0])
    pieces = [{"a": trial.tokens(count)} for count in (129, 5, 1, 1)]

    def script(driver):
        return [driver.values(DECODER, piece) for piece in pieces]

    trial.compare(g, as_logits(output), script, 0.025)
