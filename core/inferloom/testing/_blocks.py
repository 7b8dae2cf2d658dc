"""Runs of ops that backends like to fuse, and look-alikes that they must leave alone."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from inferloom import ops
from inferloom._graph.builder import Graph, Value
from inferloom.errors import PluginError
from inferloom.tensor import WeightType
from inferloom.testing._row_ops import layer, norm_weights
from inferloom.testing._trial import LONG_STEP, ROW_COUNTS, SIXTEEN_BITS, Check, Trial
from inferloom.testing._weight_types import random_matrix, tolerance_of

_WIDTH = 96


class _Parts:
    """Makes layers whose matrices take their types in turn from a list."""

    def __init__(self, trial: Trial, types: Sequence[WeightType]):
        self.g = Graph()
        self.x = trial.random_input(self.g, _WIDTH)
        self._trial = trial
        self._types = list(types)

    def linear(self, x: Value, width: int = _WIDTH, *, biased: bool = False) -> Value:
        self._types.append(self._types.pop(0))
        matrix = random_matrix(self._trial, self._types[-1], width, x.width)
        return self.g.linear(x, layer(matrix, self._trial.normal(width) if biased else None))

    def norm(self, x: Value) -> Value:
        return self.g.rms_norm(x, norm_weights(self._trial, x.width, biased=False), 1e-5)


def _gated_feed_forward(p: _Parts) -> Value:
    h = p.norm(p.x)
    return p.x + p.linear(p.g.silu(p.linear(h, 160)) * p.linear(h, 160)) * 0.002


def _gate_from_one_matrix(p: _Parts) -> Value:
    up, gate = p.g.split(p.linear(p.x, 128, biased=True), [64, 64])
    return p.norm(p.linear(up * p.g.gelu_erf(gate), biased=True) + p.x)


def _projections_into_attention(p: _Parts) -> Value:
    g, h = p.g, p.norm(p.x)
    q, k, v = p.linear(h, biased=True), p.linear(h, 24), p.linear(h, 24, biased=True)
    rope = ops.Rope(head_size=24, frequencies=np.full(12, 0.3, np.float32), pairing="adjacent")
    attention = ops.Attention(heads=4, kv_heads=1, head_size=24, scale=0.001)
    return p.linear(g.attention(g.rope(q, rope), g.rope(k, rope), v, attention)) + p.x


def _intermediates_used_again(p: _Parts) -> Value:
    g, h = p.g, p.norm(p.x)
    gate, up = p.linear(h), p.linear(h)
    active = g.silu(gate)
    down = p.linear(active * up)
    total = down + p.x
    return g.concatenate(*map(p.norm, (total, down, active, gate, up, h, p.x)))


def _residual_made_later(p: _Parts) -> Value:
    """Neither sum can be done where its first product is."""
    first, second = p.linear(p.x), p.linear(p.x)
    later = p.linear(p.g.relu(first) + p.linear(p.g.tanh(p.x)))
    return (second + later * 0.1) + (first + first)


def _check(
    trial: Trial,
    *,
    build: Callable[[_Parts], Value],
    type_names: Sequence[str],
    counts: Sequence[int],
) -> None:
    types = [trial.registry.weight_types.require(name, PluginError) for name in type_names]
    # Two products in a row each add their error.
    tolerance = 2 * max(SIXTEEN_BITS, *map(tolerance_of, types))
    trial.compare_rows(build(_Parts(trial, types)), tolerance, counts)


CHECKS: dict[str, Check] = {
    f"block/{build.__name__[1:]}/{'+'.join(names)}{suffix}": partial(
        _check, build=build, type_names=names, counts=counts
    )
    for build in (
        _gated_feed_forward,
        _gate_from_one_matrix,
        _projections_into_attention,
        _intermediates_used_again,
        _residual_made_later,
    )
    for names in (["F32"], ["Q4_0"], ["Q5_0", "F16", "Q8_0"])
    for suffix, counts in (("", ROW_COUNTS), ("/long_step", LONG_STEP))
}
