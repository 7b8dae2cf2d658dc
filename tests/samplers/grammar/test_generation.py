"""Constraints through `generate` and `chat`, on tiny random models unless marked."""

import datetime
import json
import re
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import inferloom
import inferloom_grammar
from inferloom_grammar._sampler import create
from support import assets, tiny_models, vocabularies
from support.grammars import BYTES, Pieces, accepts, both_engines, compiled, using
from support.scripted import WatchedBackend

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2},
        "friends": {"type": "array", "items": {"$ref": "#"}},
        "age": {"type": "integer", "minimum": 100},
    },
    "required": ["name", "age"],
}
FLAG = {
    "type": "object",
    "properties": {"is_ready_for_launch": {"type": "boolean"}},
    "required": ["is_ready_for_launch"],
    "additionalProperties": False,
}
HELLO = [{"role": "user", "content": "Hi"}]


def load(**settings):
    return inferloom.load(tiny_models.tiny_llama(vocabulary=True, layers=1), threads=1, **settings)


@pytest.fixture(scope="module")
def model():
    with load() as model:
        yield model


def sampler(tokenizer, max_tokens=1000, rows=None, **options):
    context = inferloom.SamplerContext(
        tokenizer=tokenizer,
        vocabulary_size=rows or len(tokenizer),
        prompt=(),
        max_tokens=max_tokens,
        drops_leading_space=False,
        random=lambda: 0.0,
    )
    return create({"finish_json": False, "fast_forward": False} | options, context)


def left(one, size):
    logits = inferloom.Logits(np.zeros(size, np.float32))
    one.apply(logits)
    return logits.tokens[np.isfinite(logits.values)].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"n": 3},
        {"beams": 3, "n": 2},
        {"top_k": 1, "repeat_penalty": 1.5},
        {"mirostat": 2},
        {"typical_p": 0.5, "tfs_z": 0.9, "dry_multiplier": 1.0, "dynatemp_range": 0.5},
        {"speculate": True, "fast_forward": True, "logprobs": 1},
    ],
)
def test_a_constraint_holds_in_batches_and_with_every_way_to_choose(model, options):
    pattern = r"[α-ω]{2}🚀(-[0-9]{2}){1,3}"
    for done in model.generate(["a", "bb", "ccc"], regex=pattern, seed=1, **options):
        answers = [done, *done.alternatives]
        assert len(answers) == options.get("n", 1)
        assert all(re.fullmatch(pattern, a.text) and a.finish_reason == "stop" for a in answers)


def test_choices_may_be_any_iterable(model):
    answers = model.generate(["a", "b"], choices=iter(["yes", "no"]), seed=0)
    assert {done.text for done in answers} <= {"yes", "no"}


def test_control_tokens_are_never_chosen_for_their_spelling(model):
    bias = dict.fromkeys(model.tokenizer.control_tokens, 100.0)
    done = model.generate(
        "a", json_schema={"type": "string", "maxLength": 8}, logit_bias=bias, seed=0
    )
    assert done.finish_reason == "stop" and len(done.parsed) <= 8
    assert model.tokenizer.control_tokens.isdisjoint(done.tokens)


def test_whitespace_has_a_cap(model):
    bias = {model.tokenizer.encode_continuation(space)[0]: 100.0 for space in " \t\r\n"}
    done = model.generate("a", json_schema=FLAG, logit_bias=bias, seed=0)
    assert done.finish_reason == "stop" and done.parsed.keys() == {"is_ready_for_launch"}


def test_a_cut_document_is_never_mended(model):
    options = {"json_schema": {"type": "array", "minItems": 20}, "max_tokens": 6}
    *_, last = model.stream("a", **options)
    for done in (model.generate("a", **options), last.completion):
        assert done.finish_reason == "length"
        with pytest.raises(inferloom.InferloomError, match="cut"):
            _ = done.parsed


@pytest.mark.parametrize("options", [{"n": 4}, {"beams": 2}, {"fast_forward": True}])
@pytest.mark.parametrize("max_tokens", [24, 40])
def test_finish_json_always_closes_in_time(model, max_tokens, options):
    done = model.generate(
        "a", json_schema=PERSON, finish_json=True, max_tokens=max_tokens, seed=0, **options
    )
    for answer in (done, *done.alternatives):
        assert answer.finish_reason == "stop"
        jsonschema.validate(answer.parsed, PERSON)


@both_engines
def test_finish_json_counts_tokens_and_rules_out_only_what_is_too_late(engine):
    tokenizer = Pieces([*BYTES, "true", "false]"])
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 1}
    with using(engine):
        one = sampler(tokenizer, max_tokens=4, json_schema=schema, finish_json=True)
        with pytest.raises(inferloom.InferloomError, match="room for 4 tokens"):
            sampler(tokenizer, max_tokens=3, json_schema=schema, finish_json=True)
    for token, expected in [(ord("["), [256, 257]), (256, [ord("]")]), (ord("]"), [259])]:
        one.accept(token)
        assert left(one, len(tokenizer)) == expected


@pytest.mark.parametrize("name", ["llama3", "llama-spm"])
def test_finish_json_on_real_vocabularies(name, rng):
    tokenizer = vocabularies.published(name)
    for max_tokens in (12, 30):
        one, tokens = sampler(tokenizer, max_tokens, json_schema=PERSON, finish_json=True), []
        while not tokens or tokens[-1] not in tokenizer.end_tokens:
            tokens.append(int(rng.choice(left(one, len(tokenizer)))))
            one.accept(tokens[-1])
        assert len(tokens) <= max_tokens
        jsonschema.validate(json.loads(tokenizer.decode(tokens)), PERSON)


def test_fast_forward_gives_the_same_text_in_fewer_steps():
    watched, runs = WatchedBackend(), []
    with load(backend="watched", plugins=[watched]) as model:
        for forward in (False, True):
            watched.steps.clear()
            done = model.generate("a", json_schema=FLAG, temperature=0, fast_forward=forward)
            runs.append((done.text, len(watched.steps)))
    assert runs[0][0] == runs[1][0] and runs[1][1] <= runs[0][1] - len("is_ready_for_launch")


def test_fast_forward_holds_back_what_a_longer_token_could_take():
    tokenizer = vocabularies.published("llama3")
    one = sampler(tokenizer, json_schema=FLAG, fast_forward=True)
    usual = tokenizer.encode_continuation('{"is_ready_for_launch": true}')
    one.accept(usual[0])
    assert one.forced_tokens() == usual[1:-3]  # all but the quote, since `":` is one token


@pytest.mark.parametrize("regex", [".*", "a"])
def test_padding_rows_are_masked(regex):
    tokenizer = Pieces([*BYTES, *(f"a{n}" for n in range(500))])
    assert max(left(sampler(tokenizer, rows=800, regex=regex), 800)) < len(tokenizer)


def test_a_dead_end_in_the_vocabulary_is_named():
    one = sampler(Pieces(["a", "bc"]), regex="ab")
    one.accept(0)
    with pytest.raises(inferloom.InferloomError, match="goes on with 'b'"):
        left(one, 4)


def test_describe_schema_shows_the_schema_to_the_model(model):
    shown = model.chat_tokens(HELLO, json_schema=FLAG, describe_schema=True)
    assert json.dumps(FLAG) in model.tokenizer.decode(shown)
    assert model.chat_tokens(HELLO, json_schema=FLAG) == model.chat_tokens(HELLO)


@pytest.mark.parametrize("switch", ["describe_schema", "finish_json"])
def test_a_switch_without_its_schema_is_an_error(model, switch):
    with pytest.raises(inferloom.InferloomError, match=f"{switch} needs json_schema"):
        model.chat(HELLO, **{switch: True})


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(9, ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    seen: datetime.datetime | None = None


class Owner(pydantic.BaseModel):
    born: datetime.date
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    nickname: str | None = None


@pytest.mark.parametrize(("letter", "kind"), [("c", Cat), ("d", Dog)])
def test_a_pydantic_class_gives_validated_instances(model, letter, kind):
    bias = {model.tokenizer.encode_continuation(each)[0]: 100.0 for each in (letter, ",")}
    done = model.generate(
        "a", json_schema=Owner, n=3, seed=0, logit_bias=bias, finish_json=True, max_tokens=120
    )
    for owner in (answer.parsed for answer in (done, *done.alternatives)):
        assert isinstance(owner.born, datetime.date) and isinstance(owner.pet, kind)


def test_a_pydantic_class_asks_for_tags_and_allows_no_other_keys():
    grammar = compiled(json_schema=Owner)
    for pet in ('{"kind": "dog", "seen": null}', '{"lives": 1}', '{"kind": "cat", "x": 1}'):
        assert accepts(grammar, f'{{"born": "2001-02-03", "pet": {pet}}}') == ("dog" in pet)
    assert accepts(compiled(json_schema=pydantic.TypeAdapter(list[Cat])), '[{"lives": 2}]')


def test_a_validator_that_no_schema_shows_fails_as_our_error(model):
    class Even(pydantic.BaseModel):
        number: Annotated[Literal[1], pydantic.AfterValidator(lambda _: int("odd"))]

    with pytest.raises(inferloom.InferloomError, match="could not be loaded"):
        _ = model.generate("a", json_schema=Even, seed=0).parsed


@pytest.mark.reference
def test_t5_follows_a_grammar_and_names_what_it_cannot_spell():
    with inferloom.load(assets.hub_folder(assets.T5_SMALL), threads=1) as model:
        prompt, choices = "translate English to German: Good morning", ["Hallo", "Guten Morgen"]
        for options in ({}, {"beams": 2}, {"finish_json": True, "max_tokens": 5}):
            assert model.generate(prompt, choices=choices, **options).text == "Guten Morgen"
        with pytest.raises(inferloom.InferloomError, match=r"no token for '\{' or '\}'"):
            inferloom_grammar.compile(model.tokenizer, json_schema=FLAG)
