"""One request does not fail another, and long work is cut so that others can run between."""

import numpy as np
import pytest

import inferloom
import inferloom.testing
from inferloom.errors import BackendError, PluginError
from support.conformance import MODELS
from support.tiny_models import tiny_bert, tiny_llama, tiny_t5

POISON = 99


def text(length, start=0):
    return [1 + (start + place * place) % 50 for place in range(length)]


@pytest.mark.parametrize("options", [{"n": 16, "seed": 1}, {"beams": 16}])
def test_parallel_bounds_the_answers_of_one_request(load, watch, options):
    expected = load(tiny_llama(), backend="cpu").generate([1, 2], max_tokens=5, **options)
    on_cpu = load(tiny_llama(), backend="cpu", parallel=2)

    load(tiny_llama(), parallel=2).generate([1, 2], max_tokens=5, **options)

    assert max(len(batch.starts) - 1 for batch in watch.steps) == 2
    assert on_cpu.generate([1, 2], max_tokens=5, **options) == expected


def test_a_prompt_for_which_the_cache_cannot_grow_fails_alone(load, watch, becomes_idle):
    model = load(tiny_llama(context=1024))
    prompts = [text(5), text(400), text(40, 1), text(9, 2)]
    watch.page_limit = 8
    watch.gate.clear()

    def inputs():
        yield from prompts
        watch.gate.set()  # only now, so that they meet in a step

    done = list(model.generate_each(inputs(), errors="return", max_tokens=3, temperature=0))

    assert [type(each.error) for each in done] == [type(None), BackendError, *[type(None)] * 2]
    for prompt, each in zip(prompts, done, strict=True):
        assert (
            each.error or each.tokens == model.generate(prompt, max_tokens=3, temperature=0).tokens
        )
    assert becomes_idle(model)


def test_prompts_that_each_fit_the_memory_all_finish(load, watch):
    prompts = [text(100, start) for start in range(12)]
    options = {"max_tokens": 4, "n": 2, "seed": 1}
    expected = load(tiny_llama()).generate(prompts, **options)
    watch.page_limit = 8

    assert load(tiny_llama()).generate(prompts, **options) == expected


@pytest.mark.parametrize(
    ("failure", "expected"),
    [(MemoryError(), BackendError), (SystemExit(), PluginError), (StopIteration(), PluginError)],
)
@pytest.mark.parametrize(
    ("make", "job"), [(tiny_llama, "generate"), (tiny_t5, "generate"), (tiny_bert, "embed")]
)
def test_an_input_that_fails_a_step_fails_alone(load, watch, make, job, failure, expected):
    model = load(make())
    options = {"max_tokens": 1, "temperature": 0} if job == "generate" else {}
    watch.failure, watch.fails_on = failure, POISON
    watch.gate.clear()

    def inputs():
        yield from ([1, 2], [3, 4], [5, POISON], [6, 7])
        watch.gate.set()

    results = list(getattr(model, f"{job}_each")(inputs(), errors="return", **options))

    errors = [
        each if isinstance(each, Exception) else getattr(each, "error", None) for each in results
    ]
    assert [error and type(error) for error in errors] == [None, None, expected, None]
    assert watch.widest_failure > 1  # otherwise it never had a neighbour


@pytest.mark.parametrize(
    "name", [name for name in MODELS if not name.endswith(("reranker", "classifier"))]
)
@pytest.mark.parametrize("quantize", [None, "Q8_0"])
def test_a_long_text_gives_the_same_bits_in_stages(name, quantize):
    def results(**settings):
        with inferloom.load(MODELS[name](), backend="cpu", quantize=quantize, **settings) as model:
            found = [model.token_states(text(45)), model.embed(text(30), bidirectional=True)]
            if model.info.is_encoder_decoder:
                found.append(model.logits([0, 1], source=text(45)))
            return [each.tobytes() for each in found], model.stats

    (whole, in_one), (staged, in_stages) = results(), results(step_tokens=8)

    assert staged == whole
    # Gemma 4's blocks share more than the residual stream, so there is no place to cut.
    assert (in_stages.steps > in_one.steps) == (not name.startswith("gemma4"))
    assert in_stages.computed_tokens == in_one.computed_tokens


def test_a_long_pair_is_ranked_alike_in_stages():
    def ranking(**settings):
        with inferloom.load(tiny_bert(vocabulary=True, reranker=True), **settings) as model:
            return model.rerank("which tea?", ["green tea " * 5, "black coffee " * 3]), model.stats

    (whole, in_one), (staged, in_stages) = ranking(), ranking(step_tokens=8)

    assert staged == whole
    assert in_stages.steps > max(in_one.steps, len(whole))


def test_two_long_texts_may_take_turns_stage_by_stage(load, watch):
    model = load(tiny_bert(), step_tokens=8)
    texts = [text(40), text(41, 3)]
    expected = model.embed(texts)
    watch.steps.clear()
    watch.gate.clear()
    watch.entered.clear()

    def one(ids, then):
        yield ids
        assert watch.entered.wait(60)  # so the second always comes during the first's first stage
        then()

    second = []
    first = model.embed_each(
        one(texts[0], lambda: second.extend(model.embed_each(one(texts[1], watch.gate.set))))
    )

    np.testing.assert_array_equal([*first, *second], expected)
    assert [len(batch.tokens) for batch in watch.steps] == [40, 40, 41, 40, 41, 41]
