"""With every kind of memory, a sequence's bits depend on its own tokens alone."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inferloom
from support.tiny_hybrids import HybridPlugin, tiny_hybrid

OPTIONS = {"max_tokens": 40, "logprobs": 2, "ignore_eos": True}
TEXT = list(b"one two three, one two four; one two three. " * 3)


@pytest.fixture(scope="module", params=["wwf", "cdf", "dwfr"])
def load(request):
    model, plugins = tiny_hybrid(request.param, context=192), [HybridPlugin()]
    return functools.partial(inferloom.load, model, backend="cpu", threads=1, plugins=plugins)


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(1, len(TEXT)), min_size=2, max_size=4),
    step_tokens=st.integers(3, 140),
    cache_tokens=st.sampled_from([192, 256, None]),
    choice=st.sampled_from([{"temperature": 0}, {"seed": 1, "n": 2}, {"beams": 2}]),
)
def test_batches_chunks_reuse_preemption_and_restarts(
    load, tmp_path_factory, lengths, step_tokens, cache_tokens, choice
):
    prompts = [[*TEXT[:length], number] for number, length in enumerate(lengths)]
    limits = {"step_tokens": step_tokens, "cache_tokens": cache_tokens}
    with load() as model:
        plainly = {"reuse_prefix": False, "speculate": False}
        expected = [model.generate(each, **OPTIONS | choice | plainly) for each in prompts]

    folder = tmp_path_factory.mktemp("cache")
    has_preempted = False
    for _ in range(2):
        with load(cache_dir=folder, **limits) as model:
            answers = model.generate(prompts, **OPTIONS | choice)
            has_preempted |= model.stats.preemptions > 0
        assert answers == expected
    if not has_preempted:  # which may drop a snapshot before it is written
        for answer, length in zip(answers, lengths, strict=True):
            assert answer.usage.cached_tokens >= length - 40
