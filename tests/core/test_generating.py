import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import inferloom
from inferloom.errors import ContextOverflow, InferloomError, InvalidInput, UnsupportedJob
from support.references import log_softmax
from support.scripted import ScriptPlugin
from support.serving import saying
from support.tiny_models import BOS, EOS, TURN_END, TURN_START, tiny_bert, tiny_llama, tiny_t5


def test_a_stream_never_splits_a_character(model):
    chunks = list(model.stream("x", script=saying("ß鰻🚀")))

    assert [chunk.text for chunk in chunks if chunk.text] == ["ß", "鰻", "🚀"]
    assert [token for chunk in chunks for token in chunk.tokens] == list("ß鰻🚀".encode())
    assert [chunk.finish_reason for chunk in chunks] == [None] * 9 + ["stop"]
    assert chunks[-1].completion == model.generate("x", script=saying("ß鰻🚀"))


@pytest.mark.parametrize(
    ("said", "text", "stop_string"),
    [("ok<END>more", "ok", "<END>"), ("ok<Egg", "ok<Egg", None), ("ok<EN", "ok<EN", None)],
)
def test_a_stop_string_is_never_shown_and_held_text_is_released(model, said, text, stop_string):
    chunks = list(model.stream("x", script=saying(said), stop=["<END>"]))

    assert "".join(chunk.text for chunk in chunks) == text
    assert chunks[-1].completion.stop_string == stop_string


@pytest.fixture(scope="module")
def scripted():
    source = tiny_llama(vocabulary=True, layers=1)
    with inferloom.load(source, backend="numpy", plugins=[ScriptPlugin()]) as model:
        yield model


@given(
    said=st.text("abé", max_size=10),
    stops=st.lists(st.text("abé", min_size=1, max_size=3), max_size=3),
)
def test_text_ends_before_the_first_stop_string_to_be_completed(scripted, said, stops):
    expected = said
    for end in range(len(said), 0, -1):
        if lengths := [len(stop) for stop in stops if said[:end].endswith(stop)]:
            expected = said[: end - max(lengths)]

    chunks = scripted.stream("x", script=saying(said), stop=stops)

    assert "".join(chunk.text for chunk in chunks) == expected


def test_control_tokens_are_shown_only_on_request(model):
    script = [BOS, *saying("a")]

    assert model.generate("x", script=script).text == "a"
    assert model.generate("x", script=script, show_special=True).text == "<s>a"


def test_a_prompt_spells_control_tokens_only_on_request(model):
    assert model.generate("</s>", max_tokens=0).usage.prompt_tokens == 4
    assert model.generate("</s>", max_tokens=0, parse_special=True).usage.prompt_tokens == 1


def test_ignore_eos_goes_on_to_the_limit(model):
    options = {"logit_bias": {EOS: 100}, "max_tokens": 5}

    assert model.generate("x", **options).tokens == []
    done = model.generate("x", ignore_eos=True, **options)
    assert (len(done.tokens), done.finish_reason) == (5, "length")


def test_without_max_tokens_the_answer_fills_the_context(load):
    assert len(load(tiny_llama(), context=20).generate([1, 2, 3]).tokens) == 17


def test_a_seed_applies_to_each_prompt_on_its_own(model):
    options = {"seed": 5, "max_tokens": 12, "temperature": 2}
    alone = model.generate("b", **options)

    assert model.generate(["a", "b", "b"], **options)[1:] == [alone, alone]
    assert model.generate("b", **options | {"seed": 6}) != alone


def test_n_answers_differ_and_compute_their_prompt_once(load):
    model = load(tiny_llama())
    options = {"seed": 1, "max_tokens": 4, "temperature": 2}
    done = model.generate([1] * 50, n=3, **options)

    assert model.stats.computed_tokens == 50 + 3 * 3
    assert len({tuple(each.tokens) for each in (done, *done.alternatives)}) == 3
    assert done.tokens == model.generate([1] * 50, **options).tokens


def test_draws_follow_the_softmax(load):
    model = load(tiny_llama(vocabulary_size=5))
    expected = np.exp(log_softmax(model.logits([1, 2])[-1] / 3))
    options = {"n": 128, "max_tokens": 1, "temperature": 3, "top_p": 1, "min_p": 0}
    batches = [model.generate([1, 2], seed=seed, **options) for seed in range(16)]

    drawn = [each.tokens[0] for done in batches for each in (done, *done.alternatives)]

    np.testing.assert_allclose(np.bincount(drawn, minlength=5) / len(drawn), expected, atol=0.035)


def test_logprobs_are_the_models_own_for_prompt_and_answer(load):
    model = load(tiny_llama(), step_tokens=4)
    prompt = [5, 9, 2, 7, 7, 1]
    done = model.generate(prompt, max_tokens=3, seed=0, logprobs=2, prompt_logprobs=True)
    tokens = prompt + done.tokens
    expected = log_softmax(model.logits(tokens))

    entries = done.prompt_logprobs + done.logprobs
    assert [entry.token for entry in entries] == tokens[1:]
    for row, entry in zip(expected, entries, strict=False):
        assert entry.logprob == pytest.approx(row[entry.token], abs=1e-4)
        assert [token for token, _ in entry.top] == np.argsort(-row)[:2].tolist()


def test_max_tokens_zero_scores_the_prompt_alone(model):
    done = model.generate("abc", max_tokens=0, prompt_logprobs=True)

    assert (done.text, done.finish_reason, len(done.prompt_logprobs)) == ("", "length", 2)


def test_enough_beams_find_the_likeliest_sequences(load):
    model = load(tiny_llama(vocabulary_size=4))
    totals = {
        answer: model.score([1, 2], answer).logprob
        for answer in itertools.product(range(4), repeat=3)
    }
    best = sorted(totals, key=totals.get, reverse=True)[:3]

    done = model.generate([1, 2], beams=16, n=3, max_tokens=3)

    assert [tuple(each.tokens) for each in (done, *done.alternatives)] == best
    assert done.score == pytest.approx(totals[best[0]] / 3, abs=1e-4)


def test_one_beam_is_greedy_whatever_the_temperature(model):
    greedy = model.generate("x", temperature=0, max_tokens=9)

    assert model.generate("x", beams=1, temperature=5, max_tokens=9) == greedy


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.2, "seed": 2}])
def test_speculation_saves_steps_and_changes_nothing(load, options):
    options = options | {"max_tokens": 120, "logit_bias": {3: 6, 4: 6}}
    plain, guessing = load(tiny_llama()), load(tiny_llama())

    done = guessing.generate([1, 2, 3], speculate=True, **options)

    assert done == plain.generate([1, 2, 3], **options)
    assert guessing.stats.steps < plain.stats.steps


def test_nothing_is_guessed_in_a_crowded_step(load):
    options = {"temperature": 0, "max_tokens": 40, "logit_bias": {3: 6, 4: 6}}
    plain, guessing = load(tiny_llama()), load(tiny_llama())

    plain.generate([[1, 2, 3]] * 9, **options)
    guessing.generate([[1, 2, 3]] * 9, speculate=True, **options)

    assert guessing.stats == plain.stats


def test_the_order_of_samplers_can_be_set(model):
    options = {"temperature": 100, "min_p": 0.9, "max_tokens": 20, "seed": 0, "ignore_eos": True}

    filtered_first = model.generate("x", samplers="min_p;temperature", logprobs=0, **options)
    heated_first = model.generate("x", samplers=["temperature", "min_p"], logprobs=0, **options)

    totals = [sum(each.logprob for each in d.logprobs) for d in (filtered_first, heated_first)]
    assert totals[0] > totals[1] + 20


def test_chat_applies_the_template_and_keeps_text_as_text(model):
    messages = [{"role": "user", "content": "</s>"}]
    expected = [TURN_START, *b"user\n</s>", TURN_END, *b"\n", TURN_START, *b"assistant\n"]

    assert model.chat_tokens(messages) == expected
    assert model.chat(messages, seed=0, max_tokens=4) == model.generate(
        expected, seed=0, max_tokens=4
    )


def test_usage_counts_the_bos_of_a_template_once(load):
    model = load(
        chat_template="{{ bos_token + messages[0].content }}",
        overrides={"tokenizer.ggml.add_bos_token": True},
    )
    messages = [{"role": "user", "content": "ab"}]

    assert model.chat_tokens(messages) == model.tokenizer.encode("ab") == [BOS, *b"ab"]
    assert model.chat(messages, max_tokens=1).usage.prompt_tokens == 3


def test_a_given_template_takes_variables(load):
    model = load(chat_template="{{ opening }}{{ messages[0].content }}")
    messages = [{"role": "user", "content": "b"}]

    assert model.chat_tokens(messages, template_variables={"opening": "a"}) == [*b"ab"]


def test_an_encoder_decoder_chats_with_the_last_user_message(load):
    model = load(tiny_t5(vocabulary=True))
    messages = [{"role": role, "content": role} for role in ("system", "user", "assistant")]

    assert model.chat(messages, max_tokens=5) == model.generate("user", max_tokens=5)


def test_each_is_lazy_and_in_order(load):
    model = load(parallel=1)
    taken = []

    def prompts():
        for number in itertools.count():
            taken.append(number)
            yield str(number)

    results = list(itertools.islice(model.generate_each(prompts(), max_tokens=2, seed=0), 6))

    assert results == model.generate([str(number) for number in range(6)], max_tokens=2, seed=0)
    assert len(taken) <= 6 + 4


def test_each_returns_or_raises_one_prompts_failure(model):
    prompts = ["a", "", "b"]
    results = list(model.generate_each(prompts, errors="return", max_tokens=1, ignore_eos=True))

    assert [done.finish_reason for done in results] == ["length", "error", "length"]
    assert "empty" in str(results[1].error)
    raising = model.generate_each(prompts, max_tokens=1)
    next(raising)
    with pytest.raises(InvalidInput, match="index 1: The prompt is empty"):
        next(raising)


def test_each_raises_a_wrong_option_even_when_errors_are_returned(model):
    with pytest.raises(InvalidInput, match="Did you mean 'top_k'"):
        model.generate_each(["a"], errors="return", samplers="topk")


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("", {}, InvalidInput, "prompt is empty"),
        ([1, 9999], {}, InvalidInput, "9999 at position 1 is out of range"),
        ([-1], {}, InvalidInput, "out of range"),
        ([1.5], {}, InvalidInput, "whole numbers"),
        (b"a", {}, InvalidInput, "text or a list of token ids"),
        (None, {}, InvalidInput, "text or a list of token ids"),
        ("a" * 257, {}, ContextOverflow, "257 tokens exceed the context of 256"),
        ("a" * 256, {}, ContextOverflow, "no room"),
        ("a" * 200, {"max_tokens": 57}, ContextOverflow, "max_tokens to 56 or less"),
        (["a", "a" * 300], {}, ContextOverflow, "index 1"),
        ("a", {"temprature": 0}, InvalidInput, "Did you mean 'temperature'"),
        ("a", {"max_tokens": -1}, InvalidInput, "at least 0"),
        ("a", {"max_tokens": 1.5}, InvalidInput, "whole number"),
        ("a", {"temperature": math.nan}, InvalidInput, "finite"),
        ("a", {"stop": [""]}, InvalidInput, "1 to 1024 characters"),
        ("a", {"beams": 2, "n": 3}, InvalidInput, "n=3"),
        ("a", {"length_penalty": 2}, InvalidInput, "length_penalty acts only on beam search"),
        ("a", {"early_stopping": True}, InvalidInput, "early_stopping acts only on beam search"),
        ("a", {"samplers": "top_k", "min_keep": 3}, InvalidInput, "min_keep is set"),
        ("a", {"samplers": "top_p", "top_k": 3}, InvalidInput, "leaves out 'top_k'"),
        ("a", {"script": [EOS], "ignore_eos": True}, InferloomError, "No token is left"),
    ],
)
def test_bad_input_is_named(model, prompt, options, error, message):
    with pytest.raises(error, match=message):
        model.generate(prompt, **options)


def test_a_missing_ability_is_explained(load):
    hello = [{"role": "user", "content": "Hi"}]
    with pytest.raises(UnsupportedJob, match=r"has no decoder\. It can embed"):
        load(tiny_bert()).generate([1])
    with pytest.raises(UnsupportedJob, match="without a tokenizer"):
        load(tiny_llama()).chat(hello)
    with pytest.raises(UnsupportedJob, match="without a tokenizer"):
        load(tiny_llama()).generate("text")
    with pytest.raises(UnsupportedJob, match=r"It can generate, score and embed\."):
        load().rerank("query", ["document"])


def test_nothing_of_a_conversation_is_dropped_in_silence(load):
    hello = [{"role": "user", "content": "Hi"}]
    tools = [{"type": "function", "function": {"name": "add"}}]
    with pytest.raises(InvalidInput, match="Jinja source, not 'chatml'"):
        load(chat_template="chatml").chat(hello)
    assert '"name": "add"' in load().chat_text(hello, tools=tools)
    with pytest.raises(InvalidInput, match="Messages go to chat"):
        load().generate(hello)

    knowing = load(chat_template="{{ tools[0].function.name }}")
    assert knowing.chat_tokens(hello, tools=tools) == list(b"add")
