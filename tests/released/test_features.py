"""A backend that declares no feature gives the right answer or is refused the model."""

import logging
import typing
from pathlib import Path

import attrs
import numpy as np
import pytest

import inferloom
import inferloom.testing
from inferloom import Architecture, Attention, Checkpoint, Outputs, Tensor, ops
from inferloom.backend import Backend
from inferloom.errors import BackendError
from inferloom.registry import discover

FROZEN = Path(__file__).with_name("float64_backend.py")
RELEASED_OPS = {
    "Input": "name",
    "Lookup": "table",
    "Linear": "weight bias",
    "Norm": "kind weight bias eps",
    "Activation": "kind",
    "Add": "",
    "Multiply": "",
    "Affine": "scale shift",
    "Slice": "start stop",
    "Concatenate": "",
    "SelectRows": "",
    "Rope": "head_size frequencies pairing magnitude",
    "Attention": "heads kv_heads head_size kind scale soft_cap window alibi_slopes relative_bias",
    "Store": "slot",
    "CachedAttention": "attention slot",
    "Custom": "op settings kernel",
}
RELEASED_ACTIVATIONS = {"silu", "relu", "tanh", "gelu_erf", "gelu_tanh"}
ROWS = np.random.default_rng(0).standard_normal((9, 8)).astype(np.float32)
SINKS = np.array([0.3, 2.0], np.float32)
TOKENS = [3, 1, 4, 1, 5]


def novelties(op):
    """What an op holds that the first release did not have."""
    name = type(op).__name__
    if name not in RELEASED_OPS:
        return {name}
    found = {
        f"{name}.{field.name}"
        for field in attrs.fields(type(op))
        if field.name not in RELEASED_OPS[name].split()
        if getattr(op, field.name) is not field.default
    }
    if name == "Activation":
        found |= {op.kind} - RELEASED_ACTIVATIONS
    return found | (novelties(op.attention) if name == "CachedAttention" else set())


def every_novelty():
    found = set(typing.get_args(ops.ActivationKind)) - RELEASED_ACTIVATIONS
    for kind in typing.get_args(ops.AnyOp):
        name = kind.__name__
        if name not in RELEASED_OPS:
            found.add(name)
        else:
            added = attrs.fields_dict(kind).keys() - RELEASED_OPS[name].split()
            found |= {f"{name}.{field}" for field in added}
    return found


def novelties_shown(case, features):
    """What the plans of a case hold for a backend with these features."""
    reference, shown = discover().backends["numpy"], set()

    def compile(plan, settings):
        for routine in plan.routines.values():
            shown.update(*(novelties(node.op) for node in routine.nodes))
        return reference.compile(plan, settings)

    case.run(Backend(name="watched", compile=compile, features=features))
    return shown


def test_whatever_the_ops_have_gained_has_a_case_and_shows_only_where_it_is_declared():
    tagged = [case for case in inferloom.testing.cases() if case.features]

    covered = set().union(*(novelties_shown(case, case.features) for case in tagged))

    assert covered == every_novelty()
    assert [case.name for case in tagged if novelties_shown(case, ())] == []


def test_the_released_backend_passes_the_cases_of_features_that_it_lacks():
    tagged = [case for case in inferloom.testing.cases(plugins=[FROZEN]) if case.features]

    assert tagged
    for case in tagged:
        case.run("float64")


class Toy:
    """An architecture whose logits are `finish` of the rows that the tokens pick."""

    def __init__(self, finish):
        self.finish = finish

    @inferloom.hookimpl
    def inferloom_architectures(self):
        def build(g, w, c):
            return Outputs(context_length=16, logits=self.finish(g, g.lookup(g.tokens, w["rows"])))

        return [Architecture(name="toy", build=build)]


class Preferred:
    """The released backend, under a name that `auto` takes first."""

    def __init__(self, **changes):
        frozen = discover([FROZEN]).backends["float64"]
        self.backend = attrs.evolve(frozen, name="preferred", priority=1000, **changes)

    @inferloom.hookimpl
    def inferloom_backends(self):
        return [self.backend]


def with_sinks(g, x):
    return g.attention(x, x, x, Attention(heads=2, kv_heads=2, head_size=4, sinks=SINKS))


def load(finish, *plugins, **options):
    checkpoint = Checkpoint(
        source="toy",
        metadata={"general.architecture": "toy"},
        tensors={"rows.weight": Tensor.from_array("rows.weight", ROWS)},
    )
    plugins = [Toy(finish), FROZEN, *plugins]
    return inferloom.load(
        checkpoint, plugins=plugins, cache_type_k="f32", cache_type_v="f32", **options
    )


def test_a_sigmoid_is_rewritten_for_the_released_backend():
    with load(lambda g, x: g.sigmoid(x), backend="float64") as model:
        np.testing.assert_allclose(model.logits(TOKENS), 1 / (1 + np.exp(-ROWS[TOKENS])), atol=1e-7)


def test_sinks_are_refused_by_name_on_the_released_backend():
    with pytest.raises(BackendError, match="'attention_sinks', which the backend 'float64' lacks"):
        load(with_sinks, backend="float64")


def test_auto_moves_on_from_a_backend_that_lacks_a_feature(caplog):
    x = ROWS[TOKENS].reshape(-1, 2, 4).astype(np.float64)
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", x, x) / 2))
    weights /= weights.sum(axis=2, keepdims=True) + np.exp(SINKS)[:, None, None]
    expected = np.einsum("hqk,khd->qhd", weights, x).reshape(-1, 8)

    with load(with_sinks, Preferred()) as model:
        assert model.info.backend != "preferred"
        np.testing.assert_allclose(model.logits(TOKENS), expected, atol=1e-5)

    warnings = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert any("in place of 'preferred'" in each and "attention_sinks" in each for each in warnings)


def test_auto_keeps_a_backend_for_which_planning_can_rewrite(caplog):
    with load(lambda g, x: g.sigmoid(x), Preferred()) as model:
        assert model.info.backend == "preferred"
    assert caplog.text == ""


@pytest.mark.parametrize("error", [BackendError("Its heads are too wide."), MemoryError()])
def test_auto_moves_on_from_a_backend_that_cannot_compile_the_plan(error, caplog):
    def compile(plan, settings):
        raise error

    with load(lambda g, x: x, Preferred(compile=compile)) as model:
        np.testing.assert_array_equal(model.logits(TOKENS), ROWS[TOKENS])
    assert f"in place of 'preferred'. {error or 'There is not enough memory'}" in caplog.text

    with pytest.raises(BackendError, match=r"too wide|not enough memory"):
        load(lambda g, x: x, Preferred(compile=compile), backend="preferred")


def test_when_every_backend_refuses_the_error_is_the_preferred_ones(caplog):
    with pytest.raises(BackendError, match="attention_sinks"):
        load(with_sinks, Preferred(), device="abacus")
    assert caplog.text == ""
