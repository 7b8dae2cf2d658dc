"""Large and hostile grammars end in an answer or an error, and caches stay bounded."""

import functools
import gc
import itertools
import json
import math
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

import inferloom
import inferloom_grammar
from inferloom_grammar import _limits
from inferloom_grammar._schema import objects
from support.grammars import (
    BYTES,
    Pieces,
    accepts,
    after,
    allowed,
    both_engines,
    compiled,
    refusal,
    using,
)

# Recursion through a second rule, which cannot be written as a loop.
LIST = 'root ::= "[" items "]"\nitems ::= item | item "," more\nmore ::= items\nitem ::= "1" | root'


def nested(wrap, depth, inner):
    return functools.reduce(lambda part, _: wrap(part), range(depth), inner)


@pytest.mark.parametrize(
    ("constraint", "opening"),
    [
        ({"grammar": "root ::= [a-z]{0,50000}"}, ""),
        ({"json_schema": {"type": "string", "maxLength": 50000}}, '"'),
    ],
)
def test_a_large_bound_is_exact_and_shares_its_masks(constraint, opening):
    matcher = after(compiled(**constraint), opening)
    for _ in range(50_000):
        assert matcher.mask()[3] & 2 and matcher.accept(ord("a"))
    assert ord("a") not in allowed(matcher) and not matcher.accept(ord("a"))
    assert len(matcher._cache.masks) < 5


def test_counting_words_that_can_be_cut_anywhere_is_exact_and_takes_few_states():
    grammar = compiled(regex=r"(\S+\s*){1,400}")
    assert accepts(grammar, "word " * 400) and not accepts(grammar, "word " * 400 + "a")
    assert grammar._cache.automaton.size() < 2 << 20


@both_engines
def test_right_recursion_comes_back_to_the_same_state(engine):
    matcher = after(compiled(engine, grammar=LIST), "[1,[1,1],1,")
    size = matcher._cache.automaton.size()
    assert all(map(matcher.accept, b"[1,1],1," * 500))
    assert matcher._cache.automaton.size() == size


@both_engines
def test_a_text_may_nest_deeply(engine):
    assert accepts(compiled(engine, grammar=LIST), "[" * 3000 + "1" + "]" * 3000)


@both_engines
def test_long_chains_of_rules_and_many_choices_compile(engine):
    chain = "".join(f'r{i} ::= r{i + 1} "b"\n' for i in range(3000)) + 'r3000 ::= "a"\nroot ::= r0'
    assert accepts(compiled(engine, grammar=chain), "a" + "b" * 3000)
    assert accepts(compiled(engine, choices=map(str, range(5000))), "4999")


def test_a_thousand_alternatives_share_the_splitting_of_their_keys(monkeypatch):
    recognizer = mock.Mock(wraps=objects.Recognizer)
    monkeypatch.setattr(objects, "Recognizer", recognizer)
    branches = [
        {"patternProperties": {"^a": False, "b$": {"$ref": "#"}}},
        {"patternProperties": {"^a": {}}, "additionalProperties": {"const": None}},
    ]
    grammar = compiled(json_schema={"oneOf": branches})
    assert accepts(grammar, '{"a":1}') and not accepts(grammar, "{}")
    assert 0 < recognizer.call_count < 50


def test_long_chains_of_references_compile():
    links = {str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(1500)}
    grammar = compiled(json_schema={"$defs": links | {"1500": True}, "$ref": "#/$defs/0"})
    assert accepts(grammar, "[" * 1500 + "1" + "]" * 1500) and not accepts(grammar, "[[1]]")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"grammar": "root ::= " + "(" * 100_000}, "limit of 64"),
        (lambda: {"grammar": 'root ::= "a"' + "*" * 100_000}, "limit of 64"),
        (lambda: {"regex": "(" * 100_000}, "limit of 64"),
        (lambda: {"regex": "a" * 4_000_001}, "4,000,000 characters"),
        (lambda: {"json_schema": "[" * 100_000}, "too deeply"),
        (lambda: {"json_schema": nested(lambda s: {"items": s}, 200, {})}, "128 levels"),
        (lambda: {"json_schema": nested(lambda s: {"items": s}, 50_000, {})}, "too deeply"),
        (lambda: {"json_schema": nested(lambda s: {"not": s}, 100, {})}, "too deeply"),
        (
            lambda: {"json_schema": nested(lambda s: {"allOf": [s, s]}, 40, {"title": "a" * 999})},
            "4,000,000",
        ),
        (
            lambda: {"json_schema": {"dependentRequired": {str(i): ["x"] for i in range(40)}}},
            "512 alternatives",
        ),
        (lambda: {"regex": "(?=[ab]*a[ab]{40}$)[ab]*b[ab]{40}"}, "more work than the limit"),
        (lambda: {"json_schema": {"exclusiveMinimum": 10**4300 - 1}}, "over 1,000 digits"),
        (lambda: {"json_schema": {"$schema": "draft-0" + "0" * 5000}}, "draft 4 or later"),
    ],
)
def test_past_a_limit_comes_an_error(make, message):
    assert message in refusal(**make())


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"grammar": "root ::= " + "." * 3_000_000},
        lambda: {"regex": r"\p{L}" * 700_000},
        lambda: {"json_schema": {"const": "é" * 1_000_000}},
        lambda: {"json_schema": {"oneOf": [False] * 30_000}},
        lambda: {"json_schema": {"enum": [*range(10_000)], "allOf": [{"minimum": 0}] * 1000}},
        lambda: {"json_schema": {"allOf": [{"required": [str(i)]} for i in range(4000)]}},
    ],
)
def test_parts_that_multiply_each_others_cost_run_out_of_time(make, monkeypatch):
    # Each check moves this clock on by 10 ms, so only a loop that keeps checking runs out.
    ticks = itertools.count()
    clock = SimpleNamespace(thread_time=lambda: next(ticks) / 100, perf_counter=lambda: math.inf)
    monkeypatch.setattr(_limits, "time", clock)
    assert "limit of 10 seconds" in refusal(**make())


@both_engines
def test_too_much_work_for_a_token_is_an_error_that_spares_other_texts(engine, monkeypatch):
    monkeypatch.setattr(_limits, "MAX_WORK", 20_000)
    grammar = compiled(engine, grammar='root ::= x x | "a"\nx ::= root root | root')
    with pytest.raises(inferloom.InferloomError, match="too ambiguous"):
        accepts(grammar, "a" * 5000)
    assert accepts(grammar, "aaa")


@both_engines
def test_too_many_states_for_one_text_is_an_error(engine, monkeypatch):
    monkeypatch.setattr(_limits, "MAX_STATE_BYTES", 1 << 20)
    with pytest.raises(inferloom.InferloomError, match="MiB of states"):
        accepts(compiled(engine, regex="a{0,999999}"), "a" * 100_000)


@both_engines
def test_threads_share_a_grammar_whose_caches_keep_filling_up(engine, monkeypatch):
    monkeypatch.setattr(_limits, "CACHED_STATE_BYTES", 20_000)
    monkeypatch.setattr(_limits, "CACHED_MASK_BYTES", 400)
    grammar = compiled(engine, regex="[ab]*a[ab]{12}c")
    first_cache = grammar._cache

    def read(seed):
        matcher, text = grammar.matcher(), f"{seed**80:b}".replace("0", "a").replace("1", "b")
        for end, letter in enumerate(text[:200]):
            may_close = end >= 13 and text[end - 13] == "a"
            assert allowed(matcher) == list(b"abc" if may_close else b"ab")
            assert matcher.accept(ord(letter))
        return len(matcher._cache.masks)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with using(engine), ThreadPoolExecutor(4) as pool:
            assert max(pool.map(read, [3, 5, 7, 11, 13, 17])) <= 12
    finally:
        sys.setswitchinterval(interval)
    assert grammar._cache is not first_cache


def test_recent_grammars_are_kept_and_go_with_their_tokenizer():
    tokenizer = Pieces(BYTES)
    first = inferloom_grammar.compile(tokenizer, regex="a")
    assert inferloom_grammar.compile(tokenizer, regex="a") is first
    for count in range(_limits.CACHED_GRAMMARS):
        inferloom_grammar.compile(tokenizer, regex=str(count))
    latest = weakref.ref(inferloom_grammar.compile(tokenizer, regex="a"))
    assert latest() is not first
    del tokenizer, first
    gc.collect()
    assert latest() is None


def test_without_the_extension_it_works_and_says_so_once():
    program = (
        "import sys; sys.modules['inferloom_grammar._native'] = None\n"
        "from inferloom._cli import main; sys.exit(main(sys.argv[1:]))"
    )
    arguments = ["grammar", "-j", json.dumps({"type": "integer"}), "-p", "12"]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert "matches" in done.stdout and done.stderr.count("C compiler") == 1
