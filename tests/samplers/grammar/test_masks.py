"""Masks against brute force: on random grammars, and where slices stand in for a walk."""

import functools
import itertools
import random
from unittest.mock import patch

import hypothesis
import pytest
from hypothesis import strategies as st

import inferloom_grammar
from support import vocabularies
from support.fuzzing import fuzz
from support.grammars import BYTES, Pieces, allowed, both_engines, using

LETTERS = "abé"
LONGEST = 5
RULES = ["root", "x", "y"]
PIECES = [
    "a",
    "b",
    "é",
    "z",
    "a",
    "ab",
    "ba",
    "aa",
    "bb",
    "aé",
    b"\xc3",
    b"\xa9",
    b"a\xc3",
    b"\xa9b",
]


def _compound(parts):
    return st.one_of(
        st.tuples(st.sampled_from(["sequence", "either"]), parts, parts),
        st.tuples(st.just("repeat"), parts, st.integers(0, 3), st.sampled_from([None, 0, 1, 4])),
    )


bodies = st.recursive(
    st.tuples(st.just("text"), st.text(LETTERS, max_size=2))
    | st.tuples(st.just("class"), st.text(LETTERS, min_size=1, max_size=2))
    | st.tuples(st.just("rule"), st.sampled_from(RULES)),
    _compound,
    max_leaves=7,
)


def written(body):
    match body:
        case "text", text:
            return f'"{text}"'
        case "class", letters:
            return f"[{letters}]"
        case "rule", name:
            return name
        case "repeat", part, low, more:
            return f"({written(part)}){{{low},{'' if more is None else low + more}}}"
        case kind, left, right:
            return f"({written(left)} {'|' * (kind == 'either')} {written(right)})"


def joined(heads, tails):
    return {head + tail for head in heads for tail in tails if len(head + tail) <= LONGEST}


def followed(head, tail):
    if not (head[1] and tail[1]):
        return set(), set()
    return joined(head[0], tail[0]), head[1] | joined(head[0], tail[1])


def language(body, rules):
    """The short sentences, and the short starts of any sentence."""
    match body:
        case "text", text:
            return {text}, {text[:end] for end in range(len(text) + 1)}
        case "class", letters:
            return set(letters), {"", *letters}
        case "rule", name:
            return rules[name]
        case "sequence", left, right:
            return followed(language(left, rules), language(right, rules))
        case "either", left, right:
            return tuple(map(set.union, language(left, rules), language(right, rules)))
        case "repeat", part, low, more:
            one, rounds = language(part, rules), [({""}, {""})]
            for _ in range(low + (LONGEST if more is None else more)):
                rounds.append(followed(rounds[-1], one))
            return tuple(set().union(*sets) for sets in zip(*rounds[low:], strict=True))


def language_of_root(grammar):
    rules, before = dict.fromkeys(grammar, (set(), set())), None
    while rules != before:
        before, rules = rules, {name: language(body, rules) for name, body in grammar.items()}
    sentences, starts = ({text.encode() for text in texts} for texts in rules["root"])
    return sentences, starts | {start[:-1] for start in starts}


@both_engines
@fuzz(60)
@hypothesis.given(
    st.fixed_dictionaries(dict.fromkeys(RULES, st.lists(bodies, min_size=1, max_size=3)))
)
def test_masks_equal_brute_force_on_random_grammars(engine, rules):
    source = "\n".join(f"{name} ::= {' | '.join(map(written, rules[name]))}" for name in rules)
    sentences, starts = language_of_root(
        {name: functools.reduce(lambda a, b: ("either", a, b), rules[name]) for name in rules}
    )
    tokenizer = Pieces(PIECES)
    with using(engine):
        if not starts:
            with pytest.raises(ValueError, match="No text can satisfy"):
                inferloom_grammar.compile(tokenizer, grammar=source)
            return
        pending = [(b"", inferloom_grammar.compile(tokenizer, grammar=source).matcher())]
    seen = set()
    for text, matcher in pending:
        expected = [t for t, piece in enumerate(tokenizer.pieces) if text + piece in starts]
        assert matcher.is_complete() == (text in sentences)
        assert allowed(matcher) == expected + [tokenizer.eos_token] * (text in sentences)
        for token, piece in enumerate(tokenizer.pieces):
            twin, longer = matcher.fork(), text + piece
            assert twin.accept(token) == (token in expected)
            is_short = len(longer.decode(errors="replace")) <= LONGEST - 2
            if token in expected and is_short and longer not in seen:
                seen.add(longer)
                pending.append((longer, twin))


def awkward_pieces():
    """Around every edge of a slice: its lengths, its alphabet, and broken UTF-8."""
    words = ["a" * n for n in (2, 3, 5, 8, 23, 24, 25, 26, 30)] + ["é" * n for n in (1, 3, 24, 25)]
    words += ["Ab", "a1", " a", "a-a", "a.", "a@b", "日本", "\u2028", "🚀"]
    ends = ["", '"', '",', '":', "\\n", "\\", "\n", " ", "-", "A"]
    broken = [b"a\xc3", b"\xa9a", b"a\xe0\x80", b"a\xed\xa0", b"a\xf4\x90", b"a\xc3a", b"a\xf0\x9f"]
    return [*BYTES, *map("".join, itertools.product(words, ends)), '"a', '{"', '":"', *broken]


AWKWARD = {"c": Pieces(awkward_pieces()), "python": Pieces(awkward_pieces())}

classes = st.sampled_from(
    ["[a-z]", "[a-zA-Z0-9]", '[^"]', ".", r"[^\n-]", "[a-z-]", "[A-Z]", "-", "a", "[a-zé]", " "]
)
counts = st.sampled_from(["", "?", "*", "+", "{3}", "{0,4}", "{2,24}", "{0,25}", "{26,}", "{0,90}"])
runs = st.tuples(classes, counts).map("".join)
run_regexes = (
    st.tuples(
        runs,
        st.sampled_from(["", "|"]),
        runs,
        st.sampled_from(["", "?", "{2}", "-*"]),
        runs | st.just(""),
    ).map(lambda found: "({}{}{}){}{}".format(*found))
    | runs.map("({}-)*".format)
    | runs
)
lengths = st.sampled_from([0, 1, 3, 5, 24, 25, 27, 40, 90])
run_strings = st.fixed_dictionaries(
    {"type": st.just("string")},
    optional={
        "pattern": run_regexes.map("^{}$".format),
        "minLength": lengths,
        "maxLength": lengths,
    },
)
run_objects = st.fixed_dictionaries(
    {"type": st.just("object"), "properties": st.just({"a": {}, "aaaaa": False, "é": {}})},
    optional={
        "propertyNames": run_strings,
        "additionalProperties": run_strings,
        "patternProperties": st.dictionaries(
            run_regexes.map("^{}$".format), st.booleans(), max_size=1
        ),
    },
)
run_rules = st.tuples(classes, counts, classes, counts).map(
    lambda found: 'root ::= x y | "(" root ")"\nx ::= {}{} | "(" x\ny ::= {}{}'.format(
        *(f'"{part}"' if part in ("-", "a", " ") else part for part in found)
    )
)


def check_along_a_walk(grammar, size, seed, steps):
    matcher, choose = grammar.matcher(), random.Random(seed).choice
    for _ in range(steps):
        tokens = allowed(matcher)
        assert tokens == [token for token in range(size) if matcher.fork().accept(token)]
        assert matcher.accept(choose(tokens))


@fuzz(60)
@hypothesis.given(
    st.fixed_dictionaries({"regex": run_regexes})
    | st.fixed_dictionaries({"json_schema": run_strings | run_objects})
    | st.fixed_dictionaries({"grammar": run_rules}),
    st.integers(0, 9),
)
def test_slices_and_far_bounds_change_no_mask(constraint, seed):
    """The fallback has neither, so it must agree at every step."""
    matchers = []
    for engine, tokenizer in AWKWARD.items():
        # An ambiguous pattern can pass the fallback's lower limit on work.
        with using(engine), patch("inferloom_grammar._fallback.automaton._WORK_FACTOR", 0.1):
            try:
                matchers.append(inferloom_grammar.compile(tokenizer, **constraint).matcher())
            except ValueError as error:
                matchers.append(str(error))
    fast, plain = matchers
    if isinstance(fast, str):
        assert fast == plain
        return
    choose = random.Random(seed).choice
    for _ in range(8):
        tokens = allowed(fast)
        token = choose([t for t in tokens if t >= 256] or tokens)
        assert fast.accept(token)
        with using("python"):
            assert allowed(plain) == tokens and plain.accept(token)


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "bert-bge"])
def test_masks_equal_acceptance_on_real_vocabularies(name):
    tokenizer = vocabularies.published(name)
    schema = {"type": "array", "items": {"type": "string", "maxLength": 30}, "minItems": 2}
    grammar = inferloom_grammar.compile(tokenizer, json_schema=schema)
    check_along_a_walk(grammar, len(tokenizer), seed=1, steps=6)


def test_more_alphabets_than_are_kept_still_give_right_masks():
    tokenizer = Pieces(awkward_pieces())
    for last in [*range(0x38, 0x7F), 0x61]:
        grammar = inferloom_grammar.compile(tokenizer, regex=f"[ -\\x{last:x}]*")
        check_along_a_walk(grammar, len(tokenizer), seed=0, steps=1)
