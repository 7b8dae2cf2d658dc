import numpy as np
import pytest

import inferloom
from support import serving
from support.serving import saying
from support.tiny_models import BOS, TURN_START, tiny_llama
from support.waiting import wait_for

OPENAI = "/v1/completions"
NATIVE = "/completion"


def streamed_texts(server, path, **body):
    events = server.events(path, **body)
    return [each["content"] if path == NATIVE else each["choices"][0]["text"] for each in events]


@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"seed": 3, "top_k": 5, "dry_multiplier": 2.0}, {"beams": 3}],
    ids=["greedy", "sampled", "beams"],
)
def test_every_route_gives_the_librarys_answer(server, models, name, options):
    options = options | {"max_tokens": 9, "ignore_eos": True}
    expected = models[name].generate("The door", **options)
    body = {"model": name, "prompt": "The door", **options}

    whole = server.ok(OPENAI, **body)
    native = server.ok(NATIVE, **body, return_tokens=True)

    assert [choice["text"] for choice in whole["choices"]] == [expected.text]
    assert whole["usage"]["prompt_tokens"] == expected.usage.prompt_tokens
    assert whole["usage"]["completion_tokens"] == 9
    assert (native["content"], native["tokens"]) == (expected.text, expected.tokens)
    for path in (OPENAI, NATIVE):
        assert "".join(streamed_texts(server, path, **body)) == expected.text


def test_choices_count_over_prompts_and_n(client, llama):
    options = {"n": 2, "seed": 1, "max_tokens": 6}
    firsts = llama.generate(["one", "three"], **options)
    expected = [done.text for first in firsts for done in (first, *first.alternatives)]
    assert len(set(expected)) == 4

    whole = client.completions.create(model="llama", prompt=["one", "three"], **options)
    streamed = [""] * 4
    for event in client.completions.create(
        model="llama", prompt=["one", "three"], stream=True, **options
    ):
        streamed[event.choices[0].index] += event.choices[0].text

    assert [(each.index, each.text) for each in whole.choices] == list(enumerate(expected))
    assert streamed == expected
    assert whole.usage.prompt_tokens == 8  # each prompt once


@pytest.mark.parametrize("path", [OPENAI, NATIVE])
def test_characters_are_never_split(server, path):
    text = "ß鰻🚀\u2028\x85"
    pieces = streamed_texts(server, path, prompt="x", script=saying(text))
    assert [piece for piece in pieces if piece] == list(text)


@pytest.mark.parametrize("path", [OPENAI, NATIVE])
@pytest.mark.parametrize(("said", "seen"), [("ok<END>more", "ok"), ("ok<Egg", "ok<Egg")])
def test_stop_strings_are_held_back_and_released(server, path, said, seen):
    pieces = streamed_texts(server, path, prompt="x", script=saying(said), stop=["<END>"])
    assert "".join(pieces) == seen


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_token_of_the_prompt(server, llama, max_tokens, stream):
    prompt = "red grün blue"
    body = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    body["script"] = saying("!")

    (answer,) = server.events(OPENAI, **body) if stream else [server.ok(OPENAI, **body)]

    (choice,) = answer["choices"]
    text = prompt + "!" * max_tokens
    ids = list(text.encode())
    logits = llama.logits(ids[:-1])
    table = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    columns = choice["logprobs"]
    assert choice["text"] == text
    assert columns["tokens"][5:9] == ["r", "bytes:\\xc3", "bytes:\\xbc", "n"]
    assert columns["text_offset"] == [*range(7), *range(6, len(text))]
    assert columns["token_logprobs"][0] is None and columns["top_logprobs"][0] is None
    scores = llama.score(ids[:1], ids[1:]).token_logprobs
    assert columns["token_logprobs"][1:] == pytest.approx(scores, abs=1e-4)
    for top, row in zip(columns["top_logprobs"][1:], table, strict=True):
        assert list(top.values())[:2] == pytest.approx(np.sort(row)[:-3:-1], abs=1e-4)


def test_echo_without_logprobs_comes_first_in_a_stream(server):
    pieces = streamed_texts(server, OPENAI, prompt=list(b"ab"), echo=True, script=saying("cd"))
    assert pieces == ["abc", "d", ""]


def test_streamed_logprobs_join_to_the_whole(server):
    body = {"prompt": "x", "logprobs": 1, "script": saying("aéb")}
    whole = server.ok(OPENAI, **body)["choices"][0]["logprobs"]
    parts = [event["choices"][0]["logprobs"] for event in server.events(OPENAI, **body)]
    assert {key: [item for part in parts for item in part[key]] for key in whole} == whole
    assert whole["text_offset"] == [0, 1, 1, 2]


@pytest.mark.parametrize(
    ("body", "stop_type", "word", "content"),
    [
        ({}, "eos", "", "abc"),
        ({"n_predict": 2}, "limit", "", "ab"),
        ({"stop": "bc"}, "word", "bc", "a"),
    ],
)
def test_native_route_says_why_it_stopped(server, body, stop_type, word, content):
    body = body | {"prompt": "Hi", "script": saying("abc"), "cache_prompt": False}
    whole, events = server.ok(NATIVE, **body), server.events(NATIVE, **body)

    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    assert whole["content"] == content
    for last in (whole, events[-1]):
        assert (last["stop_type"], last["stopping_word"]) == (stop_type, word)
        assert (last["prompt"], last["tokens_evaluated"], last["truncated"]) == ("Hi", 2, False)
        assert last["generation_settings"]["n_predict"] == body.get("n_predict", -1)
        assert last["timings"]["predicted_n"] == last["tokens_predicted"]
        assert last["timings"]["predicted_per_second"] > 0


def test_native_probabilities(server, llama):
    expected = llama.generate("Hi", temperature=0, max_tokens=3, logprobs=2).logprobs
    answer = server.ok(NATIVE, prompt="Hi", temperature=0, n_predict=3, n_probs=2)
    assert [
        (entry["id"], entry["logprob"], [top["id"] for top in entry["top_logprobs"]])
        for entry in answer["completion_probabilities"]
    ] == [(each.token, each.logprob, [token for token, _ in each.top]) for each in expected]


def test_prompts_mix_texts_ids_and_control_tokens(server):
    prompts = ["<|im_start|>a", [TURN_START, "a"], ["<|im_", "start|>"]]
    answers = server.ok(NATIVE, prompt=prompts, n_predict=1)
    plain = server.ok(NATIVE, prompt=prompts[0], n_predict=1, parse_special=False)
    assert [answer["tokens_evaluated"] for answer in answers] == [2, 2, 12]
    assert plain["tokens_evaluated"] == 13


def test_a_prompt_that_spells_bos_gets_no_second_one():
    overrides = {"tokenizer.ggml.add_bos_token": True}
    with (
        inferloom.load(tiny_llama(vocabulary=True), threads=1, overrides=overrides) as model,
        serving.serve({"m": model}) as server,
    ):
        for content in ("a", "<s>a"):
            assert server.ok("/tokenize", content=content, add_special=True)["tokens"] == [BOS, 97]
        echoed = server.ok(OPENAI, prompt="ab", echo=True, logprobs=0, max_tokens=0)["choices"][0]
    assert echoed["logprobs"]["tokens"] == ["<s>", "a", "b"]
    assert echoed["logprobs"]["text_offset"] == [0, 0, 1]


def test_llama_servers_spellings_of_not_set(server):
    blanks = {"seed": -1, "n_predict": -1, "grammar": "", "stop": [""], "json_schema": None}
    answer = server.ok(NATIVE, prompt="x", script=saying("abc"), top_k=40.0, **blanks)
    assert answer["content"] == "abc"


@pytest.mark.parametrize("bias", [{"113": 100}, [[113, 100]], [["q", 100]], {"q": 100}])
def test_logit_bias_in_each_form(server, bias):
    assert server.ok(NATIVE, prompt="x", n_predict=3, logit_bias=bias)["content"] == "qqq"


def test_max_tokens_past_the_context_runs_to_its_end(server):
    answer = server.ok(NATIVE, prompt="x" * 2040, n_predict=4096, ignore_eos=True)
    assert (answer["tokens_predicted"], answer["stop_type"]) == (8, "limit")
    assert answer["truncated"]


def test_a_repeated_prompt_is_reported_as_cached(server):
    body = {"prompt": "The same long opening. " * 10, "max_tokens": 1}
    server.ok(OPENAI, **body)
    again = server.ok(OPENAI, **body)
    cached = again["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached > 150
    assert (again["timings"]["cache_n"], again["timings"]["prompt_n"]) == (cached, 230 - cached)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "prompt: Field required"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "1 to 2048 inputs"),
        ({"prompt": [1.5]}, "a text, a list of token ids"),
        ({"prompt": [5, 9999]}, "9999"),
        ({"prompt": ["fine", "q" * 3000]}, "3000 tokens exceed the context of 2048"),
        ({"prompt": "x", "temperature": "hot"}, "temperature"),
        ({"prompt": "x", "logprobs": 101}, "logprobs"),
        ({"prompt": ["x"] * 17, "n": 128}, "2048 answers"),
        ({"prompt": "x", "model": "bert"}, "no decoder"),
    ],
)
def test_bad_requests_are_refused_before_any_event(server, llama, body, words, stream):
    assert words in server.refusal(OPENAI, **body, stream=stream)
    wait_for(lambda: llama.stats.running + llama.stats.waiting == 0)
