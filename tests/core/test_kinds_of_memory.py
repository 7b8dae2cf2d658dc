"""Windows, recurrent state and shared slots under all that the engine does to a sequence.

The expected answers come from one step over the whole text, which reads nothing from the cache.
"""

import attrs
import numpy as np
import pytest
from numpy.testing import assert_allclose

from inferloom.errors import BackendError
from support.tiny_hybrids import HEAD_SIZE, HEADS, WIDTH, tiny_hybrid
from support.tiny_models import tiny_gemma

GREEDY = {"temperature": 0, "ignore_eos": True}
each_mix = pytest.mark.parametrize("layers", ["wf", "cdf", "cd", "w", "dwfr"])
with_state = pytest.mark.parametrize("layers", ["cdf", "dwfr"])


def random_prompts(rng, lengths):
    return [rng.integers(1, 256, length).tolist() for length in lengths]


def assert_right(whole, prompt, done):
    """Each token has the log-probability that the whole text gives it."""
    for answer in (done, *done.alternatives):
        expected = whole.score(prompt[:1], prompt[1:] + answer.tokens).token_logprobs
        found = [each.logprob for each in answer.logprobs]
        assert found
        assert_allclose(found, expected[len(prompt) - 1 :], atol=2e-3)


@pytest.fixture
def whole(load, layers):
    model = load(tiny_hybrid(layers), backend="numpy")
    yield model
    assert model.stats.cached_tokens == 0


@each_mix
@pytest.mark.parametrize("options", [GREEDY, {"seed": 1, "n": 3}, {"beams": 3}], ids=str)
def test_batches_in_uneven_steps_and_too_few_pages(load, whole, becomes_idle, rng, layers, options):
    prompts = random_prompts(rng, [1, 33, 90, 62])
    model = load(tiny_hybrid(layers), context=128, cache_tokens=192, step_tokens=27)

    answers = model.generate(prompts, max_tokens=36, logprobs=0, **options)

    for prompt, done in zip(prompts, answers, strict=True):
        assert_right(whole, prompt, done)
    assert model.stats.preemptions > 0
    assert becomes_idle(model)


@with_state
def test_a_wrong_guess_costs_a_few_rows_and_no_answer(load, whole, layers):
    prompt = list(b"one two three four five six. ") * 2
    script = list(b"one two three; four five; one two three four. five six. one; two three four")
    model = load(tiny_hybrid(layers))
    options = {"max_tokens": len(script), "script": script, "logprobs": 0}

    done = model.generate(prompt, speculate=True, **options)

    assert_right(whole, prompt, done)
    stats, rows = model.stats, len(prompt) + len(script)
    assert stats.steps < 0.8 * len(script) and stats.preemptions == 0
    assert rows < stats.computed_tokens < rows + len(script)


@with_state
@pytest.mark.parametrize("step_tokens", [5, 512])
def test_a_grammars_forced_text_runs_once(load, whole, layers, step_tokens):
    prompt, model = list(b"Say: "), load(tiny_hybrid(layers), step_tokens=step_tokens)
    regex = "[ab] comes before a text that is longer than one page, [cd] and this follows [ef]"

    done = model.generate(
        prompt, regex=regex, fast_forward=True, max_tokens=100, seed=0, logprobs=0
    )

    assert_right(whole, prompt, attrs.evolve(done, logprobs=done.logprobs[: len(done.tokens)]))
    assert model.stats.steps < len(done.tokens) / 2
    assert model.stats.computed_tokens <= len(prompt) + len(done.tokens)


@each_mix
def test_scores_and_logits_share_their_context(load, whole, rng, layers):
    context, first, second = random_prompts(rng, [150, 40, 9])
    model = load(tiny_hybrid(layers), step_tokens=50)
    expected = whole.logits(context + second)

    model.score(context, first)
    score = model.score(context, second)
    rows = np.concatenate(list(model.logit_slices(context + second, start=140)))

    assert model.stats.cached_tokens == 2 * 128
    assert_allclose(rows, expected[140:], atol=2e-3)
    whole_score = whole.score(context[:1], context[1:] + second)
    assert_allclose(score.token_logprobs, whole_score.token_logprobs[149:], atol=2e-3)


@each_mix
def test_a_prompt_goes_on_from_the_end_of_an_answer(load, whole, rng, layers):
    prompt, more = random_prompts(rng, [50, 5])
    model = load(tiny_hybrid(layers))
    longer = (
        prompt + model.generate(prompt, max_tokens=120, speculate=False, **GREEDY).tokens + more
    )

    done = model.generate(longer, max_tokens=3, logprobs=0, **GREEDY)

    assert done.usage.cached_tokens == 160
    assert_right(whole, longer, done)


@each_mix
def test_where_two_prompts_parted_a_third_resumes(load, whole, rng, layers):
    document, *questions = random_prompts(rng, [200, 150, 150, 150])
    model = load(tiny_hybrid(layers), step_tokens=32 if "w" in layers else 512)

    for question in questions:
        done = model.generate(document + question, max_tokens=2, logprobs=0, **GREEDY)

    assert done.usage.cached_tokens == 192
    assert_right(whole, document + question, done)


@pytest.mark.parametrize(
    ("reuse_prefix", "rows"), [(True, [512, 512, 160, 16]), (False, [512, 512, 176])]
)
def test_snapshots_cost_a_prompt_one_step(load, watch, rng, reuse_prefix, rows):
    (prompt,) = random_prompts(rng, [1200])
    model = load(tiny_hybrid("cdf", context=2048))

    model.generate(prompt, max_tokens=1, reuse_prefix=reuse_prefix)
    assert [len(batch.tokens) for batch in watch.steps] == rows
    edited = model.generate([*prompt[:1100], 0, 0], max_tokens=1)

    assert edited.usage.cached_tokens in ((512, 1024) if reuse_prefix else (0,))


@with_state
def test_a_step_that_fails_midway_spoils_no_neighbours_state(load, whole, watch, rng, layers):
    prompt, model = random_prompts(rng, [40])[0], load(tiny_hybrid(layers))
    watch.failure, watch.fails_on, watch.fails_late = BackendError("It broke."), 0, True
    scripted = model.prepare([5], script=[7] * 5 + [0, 7], max_tokens=7)
    innocent = model.prepare(prompt, max_tokens=12, logprobs=0, logit_bias={0: -100}, **GREEDY)
    watch.gate.clear()  # or the first request may be over before the second is read

    def requests():
        yield from (scripted, innocent)
        watch.gate.set()

    failed, done = model.generate_each(requests(), errors="return")

    assert failed.error is watch.failure and watch.widest_failure == 2
    assert_right(whole, prompt, done)


def test_layers_that_store_nothing_run_only_for_wanted_rows(load, watch, rng):
    (prompt,) = random_prompts(rng, [150])
    model = load(tiny_hybrid("wfrr"), step_tokens=64)

    done = model.generate(prompt, max_tokens=2, logprobs=0, **GREEDY)

    steps = [(name, len(b.tokens)) for name, b in zip(watch.routines, watch.steps, strict=True)]
    assert steps == [("prefill", 64), ("prefill", 64), ("prefill", 21), *[("decoder", 1)] * 2]
    assert_right(load(tiny_hybrid("wfrr")), prompt, done)


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_info_and_the_backends_pages_agree_with_the_formulas(load, backend):
    model = load(tiny_hybrid("cdwwfrl", window=40), backend=backend, cache_type_k="f16")
    model.generate([1], max_tokens=1)

    keys, values = (HEADS * HEAD_SIZE * size for size in (2, 4))
    full, window = 2 * keys + values, 2 * (keys + values)
    state = 4 * (3 * WIDTH + HEADS * HEAD_SIZE**2)
    assert model.info.cache_bytes_per_token == full
    assert model.info.cache_bytes_per_sequence == 40 * window + state
    pages = [model.program.pages_of_kind(kind).read(0) for kind in ("full", "window", "state")]
    padding = 2 * 64 if backend == "cpu" else 0  # a cache line after each layer's state
    assert [page.nbytes for page in pages] == [32 * full, 32 * window, state + padding]


@pytest.mark.parametrize(("window", "every"), [(512, 6), (1024, 6), (128, 2), (4096, 2)])
def test_a_long_prompt_takes_what_the_formula_says(load, watch, window, every):
    """Gemma 3's, gpt-oss's and Gemma 2's windows. Only the accounting runs, not the model."""
    length = 32_768
    keys = {"attention.sliding_window": window, "attention.sliding_window_pattern": every}
    model = load(tiny_gemma(settings=keys, layers=every, context=length + 64))
    watch.skips_arithmetic = True

    model.generate([token % 251 for token in range(length)], max_tokens=64, **GREEDY)

    pages, layer = watch.reserved_of, 2 * 2 * 16 * 4
    formula = (length + (every - 1) * window) * layer
    assert 32 * (pages["full"] + (every - 1) * pages["window"]) * layer < 1.15 * formula
    info = model.info
    assert length * info.cache_bytes_per_token + info.cache_bytes_per_sequence == formula


def test_a_short_request_takes_only_the_pages_that_it_fills(load, watch):
    load(tiny_gemma(settings={"attention.sliding_window": 4096})).generate([1] * 40, max_tokens=2)

    assert watch.reserved_of == {"full": 2, "window": 2}
