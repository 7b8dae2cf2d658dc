"""Experts give the bits of plain products, however a step's rows fall among them."""

import numpy as np
import pytest

from inferloom import Route
from inferloom._graph.planning import STATES
from inferloom.registry import discover
from inferloom.tensor import Tensor
from support.programs import driving, evaluate, given

EXPERTS, USED, TOKENS = 7, 3, 700  # more rows than a block, and than a task takes of one expert


def random_stack(rng, type_name, rows, columns):
    values = rng.standard_normal((EXPERTS, rows, columns), np.float32)
    return Tensor.from_array("stack", values).converted(discover().weight_types[type_name])


def routed(x, logits, route):
    g = (value := given(x)).graph
    return value, g.route(g.lookup(g.tokens, Tensor.from_array("logits", logits)), route)


@pytest.mark.parametrize("type_name", ["F16", "Q4_0", "Q8_0"])
def test_each_product_has_the_bits_of_the_plain_one(rng, device, type_name):
    x = rng.standard_normal((TOKENS, 64), np.float32)
    logits = rng.standard_normal((TOKENS, EXPERTS), np.float32)
    stack = random_stack(rng, type_name, 301, 64)  # more rows than a task puts back at once
    plain = []
    for expert in range(EXPERTS):
        value = given(x)
        product = value.graph.linear(value, stack.expert(expert))
        plain.append(evaluate(product, TOKENS, device=device))
    ids = np.sort(np.argsort(-logits, axis=1)[:, :USED], axis=1)
    expected = np.array(plain)[ids, np.arange(TOKENS)[:, None]].reshape(TOKENS, -1)

    value, routing = routed(x, logits, Route(used=USED))
    products = value.graph.expert_linear(value, stack, routing)

    np.testing.assert_array_equal(evaluate(products, TOKENS, device=device, threads=3), expected)


def test_a_block_has_the_same_bits_in_any_step_and_on_any_threads(rng, device):
    x = rng.standard_normal((TOKENS, 64), np.float32)
    value, routing = routed(x, rng.standard_normal((TOKENS, EXPERTS)), Route(used=USED))
    g = value.graph
    gate, up = (g.expert_linear(value, random_stack(rng, "Q4_0", 96, 64), routing) for _ in "gu")
    y = g.expert_linear(g.silu(gate) * up, random_stack(rng, "Q8_0", 45, 96), routing, summed=True)
    whole = evaluate(y, TOKENS, device=device)

    for threads in (2, 5):
        with driving(y, device=device, threads=threads) as driver:
            for first, count in enumerate((1, 1, 2, 7, 17, 90, 600)):
                rows = np.arange(first, first + count)
                np.testing.assert_array_equal(driver.values(STATES, {"a": rows}), whole[rows])


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
def test_a_nan_in_the_router_reaches_its_own_row_and_no_other(rng, scores):
    logits = rng.standard_normal((5, EXPERTS))
    logits[2, 6] = np.nan
    value, routing = routed(rng.standard_normal((5, 64)), logits, Route(used=2, scores=scores))
    y = value.graph.expert_linear(value, random_stack(rng, "F32", 9, 64), routing, summed=True)

    is_nan = np.isnan(evaluate(y, 5))
    assert is_nan[2].all() and is_nan.sum() == 9


def test_a_profile_counts_only_the_experts_that_were_read(rng):
    logits = np.tile(np.arange(EXPERTS), (5, 1))
    value, routing = routed(rng.standard_normal((5, 64)), logits, Route(used=USED))
    stack = random_stack(rng, "Q4_0", 40, 64)
    products = value.graph.expert_linear(value, stack, routing)
    with driving(products) as driver, driver.program.profile() as times:
        driver.values(STATES, {"a": np.arange(5)})

    (product,) = (op for op in times if op.name == "experts Q4_0 40x64")
    assert product.weight_bytes == stack.nbytes // EXPERTS * USED
    assert product.operations == 2 * 5 * USED * 40 * 64
