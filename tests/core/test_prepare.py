"""`prepare` does a request's checks, rendering and tokenizing once, and changes no answer."""

import asyncio

import attrs
import pytest

from inferloom import Request
from inferloom.errors import ContextOverflow, InvalidInput, UnsupportedJob
from support.counting import counting_preparation
from support.tiny_models import tiny_llama, tiny_t5

MESSAGES = [{"role": "user", "content": "Tea?"}]
OPTIONS = {"max_tokens": 6, "seed": 4, "logprobs": 1}


def test_a_request_gives_what_its_input_gives_in_every_call(load):
    model = load(backend="cpu")  # whose bits do not depend on the batch
    expected = model.chat(MESSAGES, **OPTIONS)
    request = model.prepare(MESSAGES, **OPTIONS)

    async def awaited():
        return [await model.achat(request), await model.agenerate(request)]

    assert isinstance(request, Request)
    assert model.chat(request) == model.generate(request) == expected
    assert model.generate([request, request]) == asyncio.run(awaited()) == [expected] * 2
    assert [*model.generate_each([request]), *model.chat_each([request])] == [expected] * 2
    assert list(model.stream(request))[-1].completion == expected
    assert model.generate(model.prepare("Tea", **OPTIONS)) == model.generate("Tea", **OPTIONS)


def test_a_stream_of_several_requests_numbers_all_their_answers(load):
    model = load(backend="cpu")
    requests = [model.prepare("Tea", n=2, **OPTIONS), model.prepare(MESSAGES, **OPTIONS)]
    pair, single = model.generate(requests)

    ends = {each.index: each.completion for each in model.stream(requests) if each.completion}

    expected = [pair, *pair.alternatives, single]
    assert [ends[index].tokens for index in range(3)] == [each.tokens for each in expected]


def test_tokens_and_room(load, model):
    request = model.prepare(MESSAGES)
    request.tokens.clear()

    assert request.tokens == model.chat_tokens(MESSAGES)
    assert request.room == model.info.context - len(request.tokens)
    assert len(model.generate(request, ignore_eos=True).tokens) == request.room
    assert load(tiny_t5(context=40)).prepare([1, 2, 3]).room == 40


def test_running_a_request_checks_renders_and_tokenizes_nothing_again(model, monkeypatch):
    counts = counting_preparation(model, monkeypatch)

    request = model.prepare(MESSAGES, **OPTIONS)
    model.chat(request)
    model.chat(request, max_tokens=2)

    assert counts == {"checked": 1, "rendered": 1, "tokenized": 1}


def test_options_beside_a_request_replace_its_own(model):
    request = model.prepare(MESSAGES, beams=2, max_tokens=9)

    done = model.chat(request, max_tokens=3, length_penalty=2.0)

    assert done == model.chat(MESSAGES, beams=2, max_tokens=3, length_penalty=2.0)
    assert model.chat(request) == model.chat(MESSAGES, beams=2, max_tokens=9)
    assert model.chat(model.prepare(MESSAGES, **OPTIONS), logprobs=False).logprobs is None
    with pytest.raises(ContextOverflow, match=f"Set max_tokens to {request.room} or less"):
        model.chat(request, max_tokens=request.room + 1)


@pytest.mark.parametrize(
    ("early", "late", "searches"),
    [
        ({}, {"temperature": 0.8}, False),
        ({"temperature": 0.8}, {"max_tokens": 4}, False),
        ({"temperature": 0.8}, {"temperature": 0}, True),
        ({"beams": 2}, {"temperature": 0.8}, True),
    ],
)
def test_a_temperature_switches_default_beams_off_whenever_it_is_given(load, early, late, searches):
    source = tiny_llama(vocabulary=True)
    model = load(attrs.evolve(source, sampling={"general.sampling.beams": 2}), backend="cpu")
    early = {"max_tokens": 5, "seed": 1} | early

    done = model.generate(model.prepare("Tea", **early), **late)

    assert (done.score is not None) == searches
    assert done == model.generate("Tea", **early | late)


@pytest.mark.parametrize(
    "late",
    [
        {"tools": [{"name": "brew"}]},
        {"template_variables": {"x": 1}},
        {"parse_special": True},
        {"json_schema": {"type": "null"}, "describe_schema": True},
    ],
    ids=lambda late: next(iter(late)),
)
def test_what_would_change_the_prompt_is_refused_not_ignored(model, late):
    with pytest.raises(InvalidInput, match="A request's prompt is fixed"):
        model.chat(model.prepare(MESSAGES), **late)


def test_a_request_belongs_to_its_model(load):
    with pytest.raises(InvalidInput, match="prepared by another model"):
        load().generate(load().prepare("Tea"))


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("Tea", {"grammar": "root ::= missing"}, "missing"),
        ("Tea", {"n": 3, "beams": 2}, "cannot come from beams"),
        ("Tea", {"max_tokens": 10**6}, "exceed the context"),
        ([1] * 10**4, {}, "10000 tokens exceed the context"),
        ([{"role": "king", "content": "Tea"}], {}, "has the role 'king'"),
    ],
    ids=["grammar", "combination", "max_tokens", "length", "role"],
)
def test_prepare_raises_what_the_run_would(model, watch, given, options, message):
    with pytest.raises(InvalidInput, match=message):
        model.prepare(given, **options)
    assert watch.steps == []


def test_options_are_checked_without_an_input(load, model, monkeypatch):
    counts = counting_preparation(model, monkeypatch)

    model.check_options("chat", template_variables={"x": 1}, regex="a+")
    with pytest.raises(InvalidInput, match="need messages"):
        model.check_options("generate", template_variables={"x": 1})
    with pytest.raises(InvalidInput, match="missing"):
        model.check_options("chat", grammar="root ::= missing")
    with pytest.raises(InvalidInput, match="'generate' or 'chat', not 'embed'"):
        model.check_options("embed")
    with pytest.raises(UnsupportedJob):
        load(tiny_llama()).check_options("chat")

    assert not counts
