"""`min_tokens` and `no_repeat_ngram_size`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.references import load
from support.tiny_models import EOS, tiny_llama


@pytest.fixture(scope="module")
def model():
    with load(tiny_llama(vocabulary=True)) as loaded:
        yield loaded


@given(prompt=st.lists(st.integers(97, 99), min_size=1, max_size=9), size=st.integers(1, 4))
def test_no_run_comes_twice_though_the_model_wants_it(model, prompt, size):
    eager = {97: 60, 98: 50, 99: 40}
    options = {"max_tokens": 12, "temperature": 0, "logit_bias": eager, "ignore_eos": True}
    tokens = prompt + model.generate(prompt, no_repeat_ngram_size=size, **options).tokens
    runs = [tokens[end - size : end] for end in range(size, len(tokens) + 1)]
    first_new = max(0, len(prompt) + 1 - size)
    assert all(run not in runs[:index] for index, run in enumerate(runs) if index >= first_new)


def test_an_answer_has_its_least_length_unless_a_grammar_ends_it(model):
    eager = {"logit_bias": {EOS: 100}, "max_tokens": 9}
    assert [len(model.generate("a", min_tokens=n, **eager).tokens) for n in (0, 3, 20)] == [0, 3, 9]
    assert model.generate("a", min_tokens=5, choices=["no"]).text == "no"
