"""Batching, chunking, prefix reuse and preemption change the cost of answers, never the answers."""

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import inferloom
from inferloom.errors import InvalidInput
from support.tiny_models import tiny_llama, tiny_t5
from support.waiting import wait_for


def greedy_without_cache(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model.logits(tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def random_prompts(rng, lengths):
    return [rng.integers(1, 100, length).tolist() for length in lengths]


def test_batched_and_chunked_decoding_equals_running_each_prefix_afresh(load, rng):
    prompts = random_prompts(rng, [1, 31, 32, 33, 70])
    plain = load(tiny_llama())
    expected = [greedy_without_cache(plain, prompt, 6) for prompt in prompts]

    done = load(tiny_llama(), step_tokens=13).generate(prompts, max_tokens=6, temperature=0)

    assert [each.tokens for each in done] == expected


def test_prompts_share_steps_and_no_step_exceeds_its_budget(load, watch, rng):
    load(tiny_llama(), step_tokens=48).generate(random_prompts(rng, [5, 9, 100]), max_tokens=8)

    assert max(len(batch.tokens) for batch in watch.steps) == 48
    assert max(len(batch.starts) - 1 for batch in watch.steps) == 3


def test_a_long_prompt_lets_a_stream_advance_in_every_step(load, watch, rng):
    short, long = random_prompts(rng, [3, 200])
    load(tiny_llama(), step_tokens=64).generate([short, long], max_tokens=20, temperature=0)

    mixed = [b for b in watch.steps[1:] if len(b.tokens) > 2]
    assert len(mixed) > 5
    assert all(batch.starts[1] == 1 and len(batch.tokens) <= 17 for batch in mixed)


def test_no_more_than_parallel_sequences_run(load, watch, rng):
    load(tiny_llama(), parallel=2).generate(random_prompts(rng, [4] * 5), max_tokens=3)

    assert max(len(batch.starts) - 1 for batch in watch.steps) == 2


def test_a_shared_prefix_is_computed_once(load, rng):
    head, first, second = random_prompts(rng, [100, 5, 5])
    model = load(tiny_llama())
    expected = model.generate(head + second, max_tokens=5, temperature=0, reuse_prefix=False)

    model.generate(head + first, max_tokens=1)
    done = model.generate(head + second, max_tokens=5, temperature=0)

    assert (expected.usage.cached_tokens, done.usage.cached_tokens) == (0, 96)
    assert done.tokens == expected.tokens


def test_a_page_is_not_reused_after_a_different_start(load, rng):
    one, other, tail = random_prompts(rng, [32, 32, 40])
    model = load(tiny_llama())
    model.generate(one + tail, max_tokens=1)

    assert model.generate(other + tail, max_tokens=1).usage.cached_tokens == 0


def test_the_last_token_of_a_fully_cached_prompt_still_runs(load, rng):
    (prompt,) = random_prompts(rng, [64])
    model = load(tiny_llama())
    first, second = (model.generate(prompt, max_tokens=3, temperature=0) for _ in range(2))

    assert second == first
    assert second.usage.cached_tokens == 32


def test_a_large_context_reserves_only_the_pages_in_use(load, watch):
    load(tiny_llama(context=1 << 20)).generate([1] * 40, max_tokens=2)

    assert watch.reserved == 2


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 1, "n": 3}, {"beams": 3}])
@pytest.mark.parametrize("make", [tiny_llama, tiny_t5])
def test_preempted_requests_finish_with_the_same_tokens(load, becomes_idle, rng, make, options):
    prompts = random_prompts(rng, [20, 3, 30, 25])
    roomy = load(make(context=96))
    cramped = load(make(context=96), cache_tokens=192)

    answers = [
        [[each.tokens for each in (done, *done.alternatives)] for done in batch]
        for batch in (m.generate(prompts, max_tokens=66, **options) for m in (roomy, cramped))
    ]

    assert answers[0] == answers[1]
    assert roomy.stats.preemptions == 0 < cramped.stats.preemptions
    assert becomes_idle(cramped)


def test_a_cache_too_small_for_one_request_is_refused_before_weights_are_read(load):
    model = tiny_llama(context=256)
    unreadable = {
        name: attrs.evolve(tensor, read=None) if len(tensor.shape) == 2 else tensor
        for name, tensor in model.tensors.items()
    }
    with pytest.raises(InvalidInput, match="cache_tokens=100 cannot hold one request"):
        load(attrs.evolve(model, tensors=unreadable), cache_tokens=100)


def test_an_unread_logit_iterator_neither_runs_ahead_nor_blocks_others(load, rng):
    (ids,) = random_prompts(rng, [60])
    model = load(tiny_llama(context=64), cache_tokens=64, step_tokens=8)
    slices = model.logit_slices(ids, start=3)
    first = next(slices)
    wait_for(lambda: model.stats.computed_tokens >= 16)  # the one slice that it computes ahead

    assert len(model.generate([1, 2], max_tokens=40).tokens) == 40
    assert model.stats.computed_tokens <= 16 + 41
    joined = np.concatenate([first, *slices])
    np.testing.assert_allclose(joined, model.logits(ids)[3:], atol=1e-4)


@pytest.fixture(scope="module")
def roomy():
    settings = {"backend": "numpy", "cache_type_k": "f32", "cache_type_v": "f32"}
    with inferloom.load(tiny_llama(layers=1, context=96), **settings) as model:
        yield model, settings


@given(
    lengths=st.lists(st.integers(1, 60), min_size=1, max_size=4),
    pages=st.integers(3, 6),
    step_tokens=st.integers(4, 70),
    parallel=st.integers(1, 4),
    options=st.sampled_from(
        [{"seed": 3, "n": 2}, {"beams": 2}, {"temperature": 0, "speculate": True}]
    ),
)
def test_any_limits_give_the_same_answers(roomy, lengths, pages, step_tokens, parallel, options):
    model, settings = roomy
    prompts = [[(7 * i) % 11 for i in range(length)] for length in lengths]
    limits = {"cache_tokens": 32 * pages, "step_tokens": step_tokens, "parallel": parallel}
    with inferloom.load(tiny_llama(layers=1, context=96), **settings, **limits) as limited:
        done = limited.generate(prompts, max_tokens=9, **options)
        assert limited.stats.cache_tokens_used == 0

    expected = model.generate(prompts, max_tokens=9, **options | {"speculate": False})
    assert [each.tokens for each in done] == [each.tokens for each in expected]


def test_a_decoders_prefix_is_reused_only_after_the_same_encoder_input(load, rng):
    ids = rng.integers(1, 100, 70).tolist()
    fresh, model = load(tiny_t5()), load(tiny_t5())
    model.logits(ids, source=[5, 6])

    other = np.concatenate([*model.logit_slices(ids, start=66, source=[6, 5])])
    assert model.stats.cached_tokens == 0
    same = np.concatenate([*model.logit_slices(ids, start=66, source=[5, 6])])
    assert model.stats.cached_tokens == 64

    np.testing.assert_allclose(other, fresh.logits(ids, source=[6, 5])[66:], atol=1e-4)
    np.testing.assert_allclose(same, fresh.logits(ids, source=[5, 6])[66:], atol=1e-4)
