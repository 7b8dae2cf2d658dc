import itertools
import json
import re

import hypothesis
import pytest
from hypothesis import strategies as st

from support.fuzzing import fuzz
from support.grammars import accepts, both_engines, compiled, refusal

TEXTS = ["".join(text) for n in range(4) for text in itertools.product('ab1 "', repeat=n)]

atoms = st.sampled_from(["a", "b", ".", "[ab]", "[^a]", r"\d", r"\S", r"[\s\d]", '"', "^", "$", ""])
signs = st.sampled_from(["*", "+", "?", "*?", "{2}", "{1,}", "{0,2}"])
regexes = st.recursive(
    atoms,
    lambda parts: (
        st.tuples(parts, parts).map("".join)
        | st.tuples(parts, parts).map("|".join)
        | st.tuples(parts, signs).map(lambda found: "(?:{}){}".format(*found))
    ),
    max_leaves=8,
)
lookaheads = st.tuples(st.sampled_from("=!"), regexes).map(lambda found: "^(?{}{})".format(*found))


@both_engines
@fuzz(60)
@hypothesis.given(st.just("") | lookaheads, regexes)
def test_regexes_match_as_in_python(engine, lookahead, body):
    source = lookahead + body
    cases = [
        ({"regex": source}, str, re.fullmatch),
        ({"json_schema": {"pattern": source}}, json.dumps, re.search),
    ]
    for constraint, written, match in cases:
        expected = [text for text in TEXTS if match(source, text)]
        try:
            grammar = compiled(engine, **constraint)
        except ValueError as error:
            assert "repeated only by" in str(error) or ("No text" in str(error) and not expected)
        else:
            assert [text for text in TEXTS if accepts(grammar, written(text))] == expected


@pytest.mark.parametrize(
    ("source", "inside", "outside"),
    [
        (r"\x41\u00e9\u{1F680}\ud83d\ude80\t\.\-\0", ["Aé🚀🚀\t.-\0"], ["A"]),
        (r"[\w-.]+[]a][a-\d]", ["a-.]-", "_a5"], ["é]a", "a]b"]),
        (r"(?<a>x)(?P<b>y){a}", ["xy{a}"], ["xy"]),
        (r"\p{Lu}\P{L}[\p{Nd}x]", ["É!٣", "A1x"], ["é!3", "Aéx"]),
        (r"[\s\S]\D\S", ["\n\né", "éé!"], ["a1a", "a٣a", "aa\x85", "aa\ufeff"]),
        (r"[\w\s]", ["a", "\u3000"], ["\ufeff", "é"]),
        (r"\A\d\W\Z", ["1→"], ["٣!", "1é"]),
    ],
)
def test_escapes_and_classes(source, inside, outside):
    grammar = compiled(regex=source)
    assert [text for text in inside + outside if accepts(grammar, text)] == inside


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (r"(a)\1", r"column 4: \1 is not supported"),
        (r"a\b", r"\b is not supported"),
        ("a(?<=a)", "lookbehinds"),
        ("(?i)a", "flags"),
        ("a++", "column 3: '+' has nothing before it"),
        ("a{,2}", "lower bound"),
        ("[z-a]", "backwards"),
        ("[[:alpha:]]", "POSIX"),
        ("a)", "never opened"),
        ("a\\", "backslash"),
        (r"\p{Klingon}", "general categories"),
        ("a^b", "No text can satisfy the regex"),
    ],
)
def test_what_cannot_be_enforced_is_refused(source, message):
    assert message in refusal(regex=source)


def test_choices_are_plain_text():
    grammar = compiled(choices=["a.", "a", "", 'é"\n'])
    texts = ["a.", "a", "", 'é"\n', "ab", "é"]
    assert [text for text in texts if accepts(grammar, text)] == texts[:4]


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({}, "needs one of"),
        ({"regex": "a", "choices": ["a"]}, "only one of regex and choices"),
        ({"choices": "ab"}, "a list"),
        ({"choices": []}, "one or more"),
        ({"choices": [1]}, "strings"),
        ({"grammar": b"root ::= ."}, "not bytes"),
        ({"json_schema": [1]}, "not list"),
        ({"json_schema": {"const": {1}}}, "not plain JSON"),
        ({"json_schema": {"const": float("nan")}}, "NaN"),
        ({"json_schema": '{"type": '}, "line 1 column 10"),
        ({"json_schema": "null"}, "must be an object"),
    ],
)
def test_a_wrong_argument_is_named(constraint, message):
    assert message in refusal(**constraint)
