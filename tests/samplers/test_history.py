"""Logit bias, and the samplers that remember earlier tokens, against their formulas."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from inferloom.errors import InvalidInput
from support.samplers import sampler, scores

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PIECES = ["a", "b", "c", "x\n", "<", ">"]
VALUES = [2.0, -1.0, 0.0, 0.5, -3.0, -math.inf, 1.0]  # the last row pads the vocabulary
HISTORIES = st.lists(st.sampled_from([0, 0, 0, 1, 1, 1, 2, 3, 4, 5, 6]), max_size=30)
WINDOWS = st.sampled_from([-1, 1, 5, 12, 64])


def after(name, history, split=0, **options):
    """A sampler that got the start of `history` as its prompt, and accepted the rest."""
    one = sampler(name, prompt=history[:split], pieces=PIECES, **options)
    for token in history[split:]:
        one.accept(token)
    return one


def check(one, expected):
    assert_allclose(scores(one, VALUES), expected, rtol=1e-5, atol=1e-6)
    left = np.array([1, 2, 4])
    assert_allclose(scores(one, VALUES, left)[left], np.array(expected)[left], rtol=1e-5, atol=1e-6)


@given(
    HISTORIES, st.integers(0, 30), WINDOWS, st.floats(0.5, 2), st.floats(-1, 1), st.floats(0.1, 1)
)
def test_penalties_follow_their_formula(history, split, last_n, repeat, frequency, presence):
    window = history if last_n < 0 else history[-last_n:]
    expected = list(VALUES)
    for token in set(window):
        scaled = VALUES[token] / repeat if VALUES[token] > 0 else VALUES[token] * repeat
        expected[token] = scaled - window.count(token) * frequency - presence

    options = {"frequency_penalty": frequency, "presence_penalty": presence}
    check(
        after("penalties", history, split, repeat_last_n=last_n, repeat_penalty=repeat, **options),
        expected,
    )


def dry_by_formula(window, breakers, allowed):
    def text(tokens):
        return "".join([*PIECES, ""][token] for token in tokens)

    def breakers_in(tokens):
        return sum(text(tokens).count(breaker) for breaker in breakers)

    expected = list(VALUES)
    for token in range(len(VALUES)):
        lengths = [
            k
            for place in range(1, len(window))
            for k in range(place + 1)
            if window[place] == token
            and window[place - k : place] == window[len(window) - k :]
            and breakers_in(window[: len(window) - k]) == breakers_in(window)
        ]
        if lengths and max(lengths) >= allowed and not breakers_in([token]):
            expected[token] -= 0.8 * 1.5 ** (max(lengths) - allowed)
    return expected


@pytest.mark.parametrize("breakers", [[], ["\n"], ["<>", "cb"]])
@given(HISTORIES, st.integers(1, 3), st.integers(0, 30), WINDOWS, st.integers(0, 3))
def test_dry_follows_its_formula(breakers, passage, times, split, last_n, allowed):
    history = (passage * times + passage[: len(passage) // 2])[-40:]
    dry = after(
        "dry",
        history,
        split,
        dry_multiplier=0.8,
        dry_base=1.5,
        dry_allowed_length=allowed,
        dry_penalty_last_n=last_n,
        dry_sequence_breakers=breakers,
    )
    check(dry, dry_by_formula(history if last_n < 0 else history[-last_n:], breakers, allowed))


def test_dry_stops_at_a_newline_unless_the_breakers_are_none():
    history = [0, 3, 1, 2, 0, 3, 1]
    assert_array_equal(scores(after("dry", history, dry_multiplier=1), VALUES), VALUES)
    unbroken = after("dry", history, dry_multiplier=1, dry_sequence_breakers=["none"])
    assert scores(unbroken, VALUES)[2] == -1.75


def test_dry_penalty_stays_finite_on_an_endless_loop():
    dry = after("dry", [0] * 20_000, 20_000, dry_multiplier=1e6, dry_penalty_last_n=-1)
    assert -math.inf < scores(dry, VALUES)[0] < -1e15


@pytest.mark.parametrize(
    ("name", "options"),
    [("penalties", {"frequency_penalty": 1}), ("dry", {"dry_multiplier": 1})],
)
def test_forks_remember_separately(name, options):
    history = [0, 1, 2, 0]
    original = after(name, history, **options)
    fork = original.fork()
    fork.accept(1)
    original.accept(3)

    assert_array_equal(scores(fork, VALUES), scores(after(name, [*history, 1], **options), VALUES))
    check(original, scores(after(name, [*history, 3], **options), VALUES))
    assert not np.array_equal(scores(fork, VALUES), scores(original, VALUES))


@pytest.mark.parametrize(
    "biases",
    [
        {0: 1.5, 2: -math.inf, 4: 1},
        {"0": 1.5, "2": False, "4": 1},
        [[0, 1], [2, False], (np.int64(4), np.float32(1)), [0, 0.5]],
    ],
)
def test_logit_bias_takes_a_mapping_or_pairs(biases):
    check(sampler("logit_bias", logit_bias=biases), [3.5, -1, -math.inf, 0.5, -2, -math.inf, 1])


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("logit_bias", {"logit_bias": {7: 1}}, "token 7, but .* end at 6"),
        ("logit_bias", {"logit_bias": {-1: 1}}, "-1 is not a token id"),
        ("logit_bias", {"logit_bias": {"cat": 1}}, "'cat' is not a token id"),
        ("logit_bias", {"logit_bias": {1: math.nan}}, "not nan"),
        ("logit_bias", {"logit_bias": {1: math.inf}}, "not inf"),
        ("logit_bias", {"logit_bias": {1: True}}, "not True"),
        ("logit_bias", {"logit_bias": [1, 2]}, "pairs"),
        ("penalties", {"repeat_penalty": 0}, "repeat_penalty=0.* at least"),
        ("dry", {"dry_sequence_breakers": "\n"}, "list of strings"),
        ("dry", {"dry_sequence_breakers": [""]}, "1 to 256 characters"),
        ("dry", {"dry_sequence_breakers": ["a"] * 257}, "256 breakers"),
        ("dry", {"dry_sequence_breakers": ["\ud800"]}, "surrogates"),
    ],
)
def test_bad_option_is_refused_with_its_cause(name, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        sampler(name, size=len(VALUES), **options)
