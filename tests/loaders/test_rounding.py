"""Calibrated rounding, against plain rounding and the GPTQ paper's algorithm."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferloom.errors import InvalidInput
from inferloom.registry import discover
from inferloom_quants import Rounding
from inferloom_quants._schemes import SCHEMES

TYPES = discover().weight_types
every_type = pytest.mark.parametrize("kind", [TYPES[name] for name in SCHEMES], ids=SCHEMES)


def correlated_moments(rng, count, columns):
    mixing = rng.normal(size=(count, columns, columns)) * np.geomspace(1, 0.01, columns)
    mixing *= rng.lognormal(size=(count, columns, 1))
    return (mixing @ mixing.swapaxes(1, 2) * (1 + 0.1 * np.eye(columns))).astype(np.float32)


def read_back(stored, kind, like):
    return kind.dequantize(stored).reshape(like.shape)


@every_type
def test_importance_lowers_the_products_error_and_moments_lower_it_further(kind):
    rng = np.random.default_rng(0)
    weights, moments = (
        rng.standard_normal((2, 37, 512), np.float32),
        correlated_moments(rng, 2, 512),
    )

    def cost(stored):
        errors = read_back(stored, kind, weights) - weights
        return ((errors @ moments) * errors).sum(axis=(1, 2))

    plain = cost(kind.quantize(weights.reshape(-1, 512)))
    importance = moments.diagonal(axis1=1, axis2=2)
    weighted = cost(Rounding.by_importance(importance).quantize(weights, kind))
    compensated = cost(Rounding.by_moments(moments).quantize(weights, kind))

    assert (weighted < (1.05 if kind.name == "Q8_0" else 0.9) * plain).all()
    assert (compensated < 0.7 * weighted).all()


def test_the_rounding_is_gptqs_and_then_a_round_of_coordinate_descent():
    """The paper's algorithm, with an inverse and a column at a time, on the same scales."""
    rng, kind = np.random.default_rng(1), TYPES["Q8_0"]
    weights, moments = rng.standard_normal((1, 9, 64), np.float32), correlated_moments(rng, 1, 64)
    stored = Rounding.by_moments(moments).quantize(weights, kind)
    blocks = stored.reshape(9, 2, 34)
    scales = blocks[..., :2].copy().view(np.float16).astype(float).repeat(32).reshape(9, 64)

    left, inverse = weights[0].astype(float), np.linalg.inv(moments[0].astype(float))
    expected = np.empty_like(left)
    uses = moments[0].diagonal()
    order = sorted(range(64), key=lambda k: (-uses.reshape(2, 32)[k // 32].sum(), -uses[k]))
    for k in order:
        expected[:, k] = np.clip(np.rint(left[:, k] / scales[:, k]), -127, 127)
        left -= np.outer(left[:, k] - expected[:, k] * scales[:, k], inverse[k] / inverse[k, k])
        inverse -= np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    first_pass = expected.copy()
    for k in order:
        slopes = (expected * scales - weights[0]) @ moments[0, k]
        best = expected[:, k] - slopes / uses[k] / scales[:, k]
        expected[:, k] = np.clip(np.rint(best), -127, 127)

    assert (expected != first_pass).any()
    np.testing.assert_array_equal(blocks[..., 2:].reshape(9, 64).view(np.int8), expected)


@every_type
@settings(max_examples=8)
@given(st.integers(0, 2**32), st.sampled_from([0, 1e-30, 1e-7, 1, 900]))
def test_odd_weights_come_back_finite_and_no_further_off_than_their_size(kind, seed, size):
    rng = np.random.default_rng(seed)
    weights = (rng.normal(size=(1, 4, 256)) * size).astype(np.float32)
    weights[0, 0, :64], weights[0, 1], weights[0, 2] = 0, size, np.abs(weights[0, 2])
    moments = correlated_moments(rng, 1, 256)

    found = read_back(Rounding.by_moments(moments).quantize(weights, kind), kind, weights)

    # The least float16 scale, 6e-8, still makes steps of up to 127 times that.
    assert np.linalg.norm(found - weights) <= np.linalg.norm(weights) + 1e-4


def test_weights_that_are_not_finite_are_refused():
    weights = np.full((1, 2, 32), np.nan, np.float32)
    with pytest.raises(InvalidInput, match="not finite"):
        Rounding.by_importance(np.ones((1, 32))).quantize(weights, TYPES["Q4_0"])
