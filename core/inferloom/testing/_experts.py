"""Routing, and products with the chosen experts."""

from collections.abc import Iterator
from functools import partial

import attrs
import numpy as np
from numpy.testing import assert_array_equal

from inferloom import ops
from inferloom._checkpoint.weights import Weights
from inferloom._graph.builder import Graph, Routing
from inferloom._graph.planning import STATES
from inferloom.arrays import Floats
from inferloom.errors import PluginError
from inferloom.registry import Registry
from inferloom.tensor import Tensor, WeightType
from inferloom.testing._driver import Driver
from inferloom.testing._row_ops import layer
from inferloom.testing._trial import INPUT_ROWS, Check, Needing, Trial, as_states, each_step, given
from inferloom.testing._weight_types import (
    WITHOUT_KERNELS,
    odd_columns,
    random_matrix,
    tolerance_of,
)


def _show(g: Graph, trial: Trial, routing: Routing) -> None:
    """Compare the weights, and the ids through experts whose product is their own number."""
    numbers = np.arange(1.0, routing.experts + 1).reshape(-1, 1, 1) / routing.experts
    ones = given(g, np.ones((INPUT_ROWS, 1), np.float32))
    ids = g.expert_linear(ones, Tensor.from_array("numbers", numbers), routing)
    trial.compare_rows(g.concatenate(ids, routing.weights))


def _route(trial: Trial, *, experts: int, route: ops.Route, biased: bool = False) -> None:
    g = Graph()
    logits = trial.normal(INPUT_ROWS, experts)
    if biased:
        route = attrs.evolve(route, bias=trial.normal(experts, scale=0.2))
    if route.scores == "softmax":
        logits[::5] += 200  # `exp` overflows unless the highest is subtracted
    _show(g, trial, g.route(given(g, logits), route))


def _ties(trial: Trial) -> None:
    g = Graph()
    logits = trial.tokens(INPUT_ROWS * 12, 3).reshape(-1, 12).astype(np.float32)
    _show(g, trial, g.route(given(g, logits), ops.Route(used=5)))


def _nan_logits(trial: Trial, *, route: ops.Route) -> None:
    """A NaN must show in its own row's result, and never become an id outside the stack."""
    g = Graph()
    logits = trial.normal(INPUT_ROWS, 12)
    logits[0] = np.nan
    logits[1, 11] = -np.nan
    logits[2, 1::2] = np.nan
    routing = g.route(given(g, logits), route)
    stack = Tensor.from_array("stack", trial.normal(12, 5, 8))
    y = g.expert_linear(trial.random_input(g, 8), stack, routing, summed=True)
    with trial.drive(g, as_states(y)) as driver:
        for tokens in (np.arange(5), np.arange(1), np.arange(70)):
            is_nan = np.isnan(driver.values(STATES, {"only": tokens}))
            assert_array_equal(is_nan, np.broadcast_to(tokens[:, None] < 3, is_nan.shape))


def _random_stack(
    trial: Trial, weight_type: WeightType, shape: tuple[int, int, int], *, whole: bool
) -> Weights:
    """If `whole`, with a bias and a scale."""
    experts, rows, columns = shape
    stack = attrs.evolve(random_matrix(trial, weight_type, experts * rows, columns), shape=shape)
    if not whole:
        return layer(stack, None)
    return layer(stack, trial.normal(experts, rows, scale=4), 1 + trial.normal(experts, scale=0.2))


def _products(trial: Trial, *, weight_type: WeightType) -> None:
    g = Graph()
    routing = g.route(trial.random_input(g, 5), ops.Route(used=3))
    shape = (5, 37, odd_columns(weight_type, 67))
    products = [
        g.expert_linear(
            trial.random_input(g, parts * shape[2]),
            _random_stack(trial, weight_type, shape, whole=parts == 1),
            routing,
            summed=summed,
        )
        for parts in (1, 3)
        for summed in (False, True)
    ]
    trial.compare_rows(g.concatenate(*products), tolerance_of(weight_type))


def _feed_forward(trial: Trial, *, type_name: str, experts: int, used: int) -> None:
    """A whole block, in a step so long that one expert gets hundreds of rows, and another none."""
    g = Graph()
    weight_type = trial.registry.weight_types.require(type_name, PluginError)
    logits = trial.normal(INPUT_ROWS, experts)
    logits[:, 1] += 2
    logits[:, 2] -= 20
    routing = g.route(given(g, logits), ops.Route(used=used))
    x = trial.random_input(g, 96, scale=0.1)
    gate, up, down = (
        _random_stack(trial, weight_type, (experts, *shape), whole=False)
        for shape in ((160, 96), (160, 96), (96, 160))
    )
    hidden = g.silu(g.expert_linear(x, gate, routing)) * g.expert_linear(x, up, routing)
    y = x + g.expert_linear(hidden, down, routing, summed=True)
    steps = [{"only": trial.tokens(count)} for count in (1, 600, 5, 40)]
    trial.compare(g, as_states(y), each_step(STATES, steps), 2 * tolerance_of(weight_type))


def _output_rows(trial: Trial) -> None:
    """The last lookup comes between two products, so that a plan drops rows of the route."""
    g = Graph()
    weight_type = trial.registry.weight_types.require("Q8_0", PluginError)
    up, down = (_random_stack(trial, weight_type, (7, 32, 32), whole=True) for _ in range(2))
    routing = g.route(trial.random_input(g, 7), ops.Route(used=2))
    hidden = g.expert_linear(trial.random_input(g, 32), up, routing) * trial.random_input(g, 64)
    y = g.expert_linear(hidden, down, routing, summed=True)
    long, short = ({"only": trial.tokens(count)} for count in (70, 3))

    def script(driver: Driver) -> Iterator[Floats]:
        for rows in ([69], [], range(1, 70, 2), [0, 5, 40]):
            yield driver.values(STATES, long, output_rows=rows)
        for rows in ([2], [], [0], [1], [], [0, 2]):
            yield driver.values(STATES, short, output_rows=rows)

    trial.compare(g, as_states(y), script, 2 * tolerance_of(weight_type))


_GROUPED = ops.Route(used=5, scores="sigmoid", groups=4, groups_used=2, scale=2.5)
_CHECKS: dict[str, Check] = {
    "route/softmax": partial(_route, experts=37, route=ops.Route(used=4)),
    "route/unnormalized": partial(_route, experts=7, route=ops.Route(used=1, normalize=False)),
    "route/all": partial(_route, experts=3, route=ops.Route(used=3, scale=0.3)),
    "route/many": partial(_route, experts=513, route=ops.Route(used=40)),
    "route/sigmoid_with_bias": partial(
        _route, experts=37, route=ops.Route(used=6, scores="sigmoid"), biased=True
    ),
    "route/groups": partial(_route, experts=28, route=_GROUPED, biased=True),
    "route/groups_by_their_best": partial(
        _route, experts=28, route=attrs.evolve(_GROUPED, scores="softmax", group_top=1)
    ),
    "route/ties": _ties,
    "route/nan/softmax": partial(_nan_logits, route=ops.Route(used=3)),
    "route/nan/groups": partial(_nan_logits, route=_GROUPED),
    "output_rows": _output_rows,
    "feed_forward/F32": partial(_feed_forward, type_name="F32", experts=4, used=1),
    "feed_forward/Q4_0": partial(_feed_forward, type_name="Q4_0", experts=19, used=4),
}


def checks(registry: Registry) -> dict[str, Check]:
    products: dict[str, Check] = {
        f"products/{weight_type.name}": partial(_products, weight_type=weight_type)
        for weight_type in (*registry.weight_types.values(), WITHOUT_KERNELS)
    }
    return {
        f"experts/{name}": Needing("experts", check) for name, check in (_CHECKS | products).items()
    }
