"""Each filter against its formula, written the slow way: a full sort, in float64."""

from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from support.samplers import sampler, scores, softmax

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


# Each takes finite logits in falling order, and returns the ranks that stay.
def top_k(logits, k):
    return np.arange(min(k, len(logits)))


def top_p(logits, limit):
    before = np.cumsum(softmax(logits)) - softmax(logits)
    return np.flatnonzero(before < limit)


def min_p(logits, share):
    p = softmax(logits)
    return np.flatnonzero(p >= share * p[0])


def top_n_sigma(logits, n):
    return np.flatnonzero(logits >= logits[0] - n * logits.std())


def typical(logits, limit):
    p = softmax(logits)
    order = np.argsort(np.abs(-np.log(p) + (p * np.log(p)).sum()), kind="stable")
    return order[np.cumsum(p[order]) - p[order] <= limit]


def tail_free(logits, z):
    second = np.abs(np.diff(softmax(logits), 2))
    past = [i for i, total in enumerate(np.cumsum(second / second.sum())) if i >= 1 and total > z]
    return np.arange(past[0] if past else len(logits))


def xtc(logits, threshold):
    return np.arange(max(0, np.count_nonzero(softmax(logits) >= threshold) - 1), len(logits))


SHARES = st.floats(0.01, 0.99)
FILTERS = {
    "top_k": (top_k, "top_k", st.integers(1, 3000)),
    "top_p": (top_p, "top_p", SHARES),
    "min_p": (min_p, "min_p", SHARES),
    "top_n_sigma": (top_n_sigma, "top_n_sigma", st.floats(0.1, 4)),
    "typ_p": (typical, "typical_p", SHARES),
    "tfs_z": (tail_free, "tfs_z", SHARES),
    "xtc": (xtc, "xtc_threshold", st.floats(0.001, 0.5)),
}


def make(name, limit, **options):
    return sampler(name, xtc_probability=1.0, **{FILTERS[name][1]: limit}, **options)


def by_formula(name, values, limit):
    order = np.argsort(-values, kind="stable")[: np.isfinite(values).sum()]
    kept = order[FILTERS[name][0](values[order].astype(np.float64), limit)]
    expected = np.full(len(values), -np.inf)
    expected[kept] = values[kept]
    return expected


@pytest.mark.parametrize("name", FILTERS)
@given(
    data=st.data(),
    size=st.sampled_from([1, 2, 3, 4, 40, 2048, 2049, 9001]),  # both sides of the sorting limit
    spread=st.sampled_from([0.1, 1, 4, 12]),
    banned_share=st.sampled_from([0, 0.5, 0.99]),
    seed=st.integers(0, 1000),
)
def test_filter_keeps_the_tokens_of_its_formula(name, data, size, spread, banned_share, seed):
    rng = np.random.default_rng(seed)
    values = (spread * rng.standard_normal(size)).astype(np.float32)
    allowed = rng.random(size) >= banned_share
    allowed[rng.integers(size)] = True
    masked = np.where(allowed, values, -np.inf)
    limit = data.draw(FILTERS[name][2])

    expected = by_formula(name, masked, limit)

    assert_array_equal(scores(make(name, limit), masked), expected)
    assert_array_equal(scores(make(name, limit), values, left=allowed), expected)


@pytest.mark.parametrize("spread", [0.3, 3])
@pytest.mark.parametrize("name", FILTERS)
def test_filter_is_right_on_a_large_vocabulary(name, spread, rng):
    values = (spread * rng.standard_normal(128_256)).astype(np.float32)
    limit = {"top_k": 1000, "min_p": 0.05, "xtc": 0.01}.get(name, 0.9)

    actual = scores(make(name, limit), values)

    # Among so many, float32 may move the edge by a token.
    assert np.count_nonzero(actual != by_formula(name, values, limit)) <= 1


@pytest.mark.parametrize("spread", [0.3, 3])
@pytest.mark.parametrize("name", ["top_p", "typ_p"])
def test_a_filter_by_mass_ranks_few_tokens(name, spread, rng, monkeypatch):
    values = (spread * rng.standard_normal(128_256)).astype(np.float32)
    monkeypatch.setattr(np, "argsort", argsort := Mock(wraps=np.argsort))

    scores(make(name, 0.9), values)

    assert 0 < max(len(call.args[0]) for call in argsort.call_args_list) < len(values) / 10


@pytest.mark.parametrize("size", [8, 4096])
def test_equal_logits_are_cut_by_token_id(size):
    zeros = np.zeros(size)
    assert np.flatnonzero(scores(make("top_k", size - 3), zeros)).tolist() == [*range(size)][-3:]
    # Top-p stops on reaching its limit, and typical only on passing it.
    assert np.flatnonzero(scores(make("top_p", 0.5), zeros) == 0).tolist() == [*range(size // 2)]
    assert np.count_nonzero(scores(make("typ_p", 0.5), zeros) == 0) == size // 2 + 1
    for name in ("min_p", "top_n_sigma", "tfs_z"):
        assert_array_equal(scores(make(name, 0.5), zeros), zeros)


@pytest.mark.parametrize(
    ("name", "strictest"),
    [("top_p", 0), ("min_p", 1), ("typ_p", 0), ("tfs_z", 0), ("top_n_sigma", 1e-9)],
)
@pytest.mark.parametrize(("min_keep", "count"), [(0, 1), (5, 5), (99, 30)])
def test_strictest_filter_leaves_min_keep_tokens(name, strictest, min_keep, count, rng):
    after = scores(make(name, strictest, min_keep=min_keep), rng.standard_normal(30))
    assert np.isfinite(after).sum() == count


def test_xtc_acts_with_its_probability_and_respects_min_keep():
    values = np.log([0.4, 0.3, 0.2, 0.06, 0.04])

    def kept(draw, **options):
        xtc = sampler("xtc", xtc_probability=0.25, random=lambda: draw, **options)
        return np.flatnonzero(np.isfinite(scores(xtc, values))).tolist()

    assert kept(0.24) == kept(0.24, min_keep=3) == [2, 3, 4]
    assert kept(0.25) == kept(0.24, min_keep=4) == [0, 1, 2, 3, 4]


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "warper", "limit"),
    [
        ("top_k", "TopKLogitsWarper", 40),
        ("top_p", "TopPLogitsWarper", 0.8),
        ("min_p", "MinPLogitsWarper", 0.05),
        ("typ_p", "TypicalLogitsWarper", 0.7),
    ],
)
def test_filter_matches_transformers(name, warper, limit, rng):
    import torch
    import transformers

    batch = 3 * rng.standard_normal((20, 5000), np.float32)
    expected = getattr(transformers, warper)(limit)(None, torch.tensor(batch, dtype=torch.float64))
    assert_allclose([scores(make(name, limit), row) for row in batch], expected.numpy())
