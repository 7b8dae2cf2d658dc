"""Sampling from the backend's best logits gives the tokens that whole rows would."""

from unittest import mock

import pytest

import inferloom
from inferloom.errors import BackendError
from support.tiny_models import tiny_llama

PROMPTS = [[5, 6, 7], [9, 8, 7, 6], [20] * 9]
SETTINGS = {"max_tokens": 40, "seed": 5, "ignore_eos": True}
HOT = {"temperature": 5, "top_k": 4, "min_p": 0, "top_p": 1}


@pytest.fixture(scope="module", params=["cpu", "numpy"])
def model(request):
    with inferloom.load(tiny_llama(vocabulary=True), backend=request.param) as loaded:
        yield loaded


def generate_and_watch(model, **options):
    counts, run = set(), type(model.program).run

    def watching(self, routine, batch):
        counts.add(batch.top_k)
        return run(self, routine, batch)

    with mock.patch.object(type(model.program), "run", watching):
        done = model.generate(PROMPTS, **SETTINGS | options)
    return [one.tokens for each in done for one in (each, *each.alternatives)], counts


@pytest.mark.parametrize(
    ("options", "is_reduced"),
    [
        ({}, True),
        (HOT | {"n": 2}, True),
        ({"temperature": 0}, True),
        ({"temperature": 0, "repeat_penalty": 50}, True),
        (HOT | {"presence_penalty": 9, "repeat_last_n": 30}, True),
        (HOT | {"logit_bias": dict.fromkeys(range(100), -9)}, True),
        (HOT | {"presence_penalty": -9}, False),
        (HOT | {"logit_bias": {70: 9}}, False),
        (HOT | {"samplers": ["top_p", "top_k", "temperature"], "top_p": 0.9}, False),
        ({"top_k": 0}, False),
    ],
)
def test_the_best_logits_are_enough_only_where_they_give_the_same_tokens(
    model, options, is_reduced
):
    whole, none = generate_and_watch(model, logprobs=0, **options)
    tokens, counts = generate_and_watch(model, **options)

    assert tokens == whole and none == {0}
    assert (0 not in counts) == is_reduced


def test_a_nan_outside_the_best_logits_is_still_reported():
    model = tiny_llama(vocabulary=True)
    values = model.tensors["output.weight"].to_numpy()
    values[-3] = float("nan")
    broken = model.with_tensors({"output.weight": inferloom.Tensor.from_array("", values)})
    with inferloom.load(broken) as loaded, pytest.raises(BackendError, match="not finite"):
        loaded.generate(PROMPTS[0], max_tokens=2)
