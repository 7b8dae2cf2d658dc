"""Temperature and Mirostat against their formulas."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from support.samplers import sampler, scores, softmax

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LOGITS = st.lists(st.floats(-20, 20, width=32), min_size=2, max_size=30).map(np.array)


def with_bans(values):
    return np.append(values, [-np.inf] * 3)


@given(LOGITS, st.floats(0.05, 0.99) | st.floats(1.01, 5))
def test_temperature_divides_the_logits(values, temperature):
    after = scores(sampler("temperature", temperature=temperature), with_bans(values))
    assert_allclose(softmax(after), softmax(with_bans(values) / temperature), atol=1e-5)


@given(LOGITS, st.floats(0.2, 2), st.floats(0.01, 3), st.floats(0.5, 2))
def test_dynamic_temperature_follows_the_entropy(values, temperature, spread, exponent):
    p = softmax(values)
    doubt = max(0, -(p * np.log(p)).sum() / math.log(len(p)))
    lowest = max(0, temperature - spread)
    chosen = max(lowest + (temperature + spread - lowest) * doubt**exponent, 1e-9)
    dynamic = sampler(
        "temperature", temperature=temperature, dynatemp_range=spread, dynatemp_exponent=exponent
    )
    after = scores(dynamic, with_bans(values))
    assert_allclose(softmax(after), softmax(with_bans(values) / chosen), atol=1e-4)


def test_temperature_near_zero_leaves_the_best_token():
    after = scores(sampler("temperature", temperature=1e-300), [1, 30, 29.99, -1e15, -np.inf])
    assert softmax(after).tolist() == [0, 1, 0, 0, 0]


@pytest.mark.parametrize("temperature", [0, -1])
def test_zero_or_less_is_greedy(temperature):
    assert sampler("temperature", temperature=temperature, dynatemp_range=1).greedy


def mirostat_count(version, p, mu, size):
    """How many tokens stay, given probabilities in falling order."""
    if version == 2:
        return max(1, np.count_nonzero(-np.log2(p) <= mu))
    t = np.array([math.log((i + 1) / i) for i in range(1, 100)])
    s = (t * np.log(p[:99] / p[1:100])).sum() / (t * t).sum()
    return max(1, int(((s - 1) * 2**mu / (1 - size ** -(s - 1))) ** (1 / s)))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("slope", [0.8, 1.2])
def test_mirostat_follows_its_formula_and_reaches_its_target(version, slope, rng):
    size, tau, eta = 1000, 4.0, 0.2
    mirostat = sampler("mirostat", size=size, mirostat=version, mirostat_tau=tau, mirostat_eta=eta)
    mu, surprises = 2 * tau, []
    for _ in range(300):
        zipf = -slope * np.log(np.arange(1, size + 1)) + 0.1 * rng.standard_normal(size)
        values = rng.permutation(with_bans(zipf)).astype(np.float32)
        order = np.argsort(-values)[:size]
        kept = order[: mirostat_count(version, softmax(values[order]), mu, size)]

        after = scores(mirostat, values)
        assert_array_equal(np.flatnonzero(np.isfinite(after)), np.sort(kept))

        p = softmax(after)
        token = int(rng.choice(len(p), p=p))
        mirostat.accept(token)
        surprises.append(-math.log2(p[token]))
        mu -= eta * (surprises[-1] - tau)
    assert np.mean(surprises) == pytest.approx(tau, abs=0.1)


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_learns_neither_from_a_fork_nor_from_a_forced_token(version):
    values = -1.1 * np.log(np.arange(1, 2001))
    original = sampler("mirostat", size=2000, mirostat=version, mirostat_eta=1)
    before = scores(original, values)
    fork = original.fork()
    fork.accept(0)
    learnt = scores(fork.fork(), values)
    fork.accept(1999)

    assert_array_equal(scores(original, values), before)
    assert_array_equal(scores(fork, values), learnt)
    assert np.isfinite(learnt).sum() > np.isfinite(before).sum()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("values", [[3.0], [1.0, 1.0, 1.0], [0.0, -1e15], [0.0, -1e-30, -np.inf]])
def test_mirostat_survives_degenerate_logits(version, values):
    mirostat = sampler("mirostat", mirostat=version, mirostat_eta=1e6)
    for _ in range(3):
        assert scores(mirostat, values)[0] == values[0]
        mirostat.accept(0)
