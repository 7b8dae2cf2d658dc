"""A huge table that is only looked up stays in its file."""

import attrs
import numpy as np
import pytest

from inferloom import Graph
from inferloom._graph.planning import STATES
from inferloom.errors import InvalidInput
from inferloom.registry import discover
from inferloom.tensor import Tensor
from inferloom_cpu import _tables
from support.programs import driving


@pytest.mark.parametrize("mapped", [False, True])
def test_only_the_rows_of_a_step_are_read(rng, mapped):
    some = Tensor.from_array("some", rng.standard_normal((7, 4096)))
    some = some.converted(discover().weight_types["Q8_0"])
    rows_read = []

    def read(start, stop):
        rows_read.extend(range(start, stop))
        return some.read(0, 7)[np.arange(start, stop) % 7]

    table = attrs.evolve(some, shape=(1 << 24, 4096), read=read)  # 73 GB
    g = Graph()
    ids = [(1 << 24) - 1, *range(20)]
    with driving(g.relu(g.lookup(g.tokens, table)), mapped=mapped) as driver:
        actual = driver.values(STATES, {"a": ids})
        for wrong in (-1, 1 << 24):
            with pytest.raises(InvalidInput, match=f"id {wrong} is out of range"):
                driver.step(STATES, {"a": [3, wrong]})
    np.testing.assert_array_equal(actual, np.maximum(some.to_numpy()[np.mod(ids, 7)], 0))
    assert sorted(rows_read) == sorted(ids)


def test_a_table_that_is_also_the_head_is_loaded(rng, monkeypatch):
    monkeypatch.setattr(_tables, "LARGEST_LOADED_BYTES", 0)
    tied, positions = rng.standard_normal((2, 9, 40), np.float32)
    table = Tensor.from_array("tied", tied)
    g = Graph()
    x = g.lookup(g.tokens, table) + g.lookup(g.positions, Tensor.from_array("p", positions))
    with driving(g.linear(x, table)) as driver:
        actual = driver.values(STATES, {"a": [8, 2]})
    np.testing.assert_allclose(actual, (tied[[8, 2]] + positions[:2]) @ tied.T, atol=1e-4)
