"""Nonsense for the three parsers and for the C entry points: an answer or an error, no crash."""

import array
import collections
import contextlib
import random

import hypothesis
import pytest
from hypothesis import strategies as st

import inferloom
from inferloom_grammar import _native
from inferloom_grammar._expressions import UNBOUNDED, Op
from support.fuzzing import fuzz
from support.grammars import compiled, draw

SIGNS = [
    *'()[]{}|*+?.^$-,"\\\n ',
    "a",
    "é",
    "\ud800",
    "\0",
    "{2}",
    "{0,3}",
    "\\x41",
    "\\u",
    "[a-c]",
]
GBNF = [*SIGNS, "root", "x", "::=", "\nx ::= ", '"a"', "#", "!", "<[97]>", "<", ">", "%json", "{}"]
# Few soups of GBNF's signs parse, so other examples are made of these.
GBNF_ITEMS = ['"a"', '"é"', "[a-c]", "[^a]", ".", " x ", " root ", '("a" | x)', "|", "*", "{0,3}"]
REGEX = [*SIGNS, "(?:", "(?=", "(?!", "\\d", "\\S", "\\Z", "[^", "\\p{", "\\ud83d"]
KEYWORDS = """
    type enum const $ref $id id $anchor $defs $schema allOf anyOf oneOf not if then else properties
    required additionalProperties patternProperties propertyNames minProperties maxProperties items
    prefixItems additionalItems contains minContains maxContains uniqueItems minItems maxItems
    format minLength maxLength minimum maximum exclusiveMinimum exclusiveMaximum multipleOf a
    dependencies dependentRequired dependentSchemas unevaluatedItems unevaluatedProperties pattern
""".split()  # noqa: SIM905 (a list would take fifty lines)
SCALARS = [None, True, False, 0, 1, 2, -1, 0.5, 1e308, 5e-324, 2**31, 10**400, "", "a", "\ud800"]
SCALARS += ["#", "#/a", "#a", "#/allOf/0", "//[", "(", "string", "object", "date", "draft-04"]

json_values = st.recursive(
    st.sampled_from(SCALARS),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3)
    ),
    max_leaves=8,
)


def soup(words):
    return st.lists(st.sampled_from(words), max_size=10).map("".join)


def outcomes(strategy, examples, attempt):
    """The share of the examples for which `attempt` returned each outcome."""
    found = []

    @fuzz(examples)
    @hypothesis.given(strategy)
    def run(example):
        found.append(attempt(example))

    run()
    return collections.Counter({each: found.count(each) / len(found) for each in set(found)})


def compile_and_draw(constraint):
    try:
        grammar = compiled(**constraint)
        if grammar._token_items:
            return "compiled"
        sentence = draw(grammar, random.Random(0), 30)  # asserts that there is no dead end
    except inferloom.InferloomError:
        return "refused"
    return "drawn" if sentence else "compiled"


SOURCES = {
    "grammar": (soup(GBNF) | soup(GBNF_ITEMS)).map('x ::= "x"\nroot ::= {}'.format),
    "regex": soup(REGEX),
    "json_schema": st.dictionaries(st.sampled_from(KEYWORDS), json_values, max_size=3),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_any_source(kind):
    shares = outcomes(st.fixed_dictionaries({kind: SOURCES[kind]}), 200, compile_and_draw)

    assert shares["drawn"] > 0.05 and shares["refused"] > 0.1


def words(numbers):
    return array.array("i", numbers).tobytes()


def random_trie(source):
    pieces = sorted(
        bytes(source.choices(b"ab1 \xc3\xa9", k=source.randint(1, 30))) for _ in range(40)
    )
    pieces = sorted([*pieces, b"a", b"a", b"b", b"1"])
    starts = [sum(map(len, pieces[:end])) for end in range(len(pieces) + 1)]
    ids = list(range(len(pieces)))
    if source.random() < 0.1:
        source.choice([starts, ids])[source.randrange(40)] = source.choice([-1, 0, 99, UNBOUNDED])
    return _native.Trie(
        b"".join(pieces), words(starts), words(ids), len(pieces) + source.randrange(40)
    )


def random_automaton(source):
    """Mostly within what the loader checks, but with no regard for what makes sense."""
    code = [Op.BYTES, 0, 0, 0, Op.TEXT, 32, 2, 0, Op.BYTES, 2, 0, 0]
    for index in range(3, source.randint(4, 14)):
        op, earlier = source.randrange(Op.CHARACTERS), source.randrange(index)
        a = source.randrange(2) if op in (Op.CALL, Op.DEFINE, Op.EXTERNAL) else index - 1
        code += [op, a, earlier, source.choice([earlier, 30, UNBOUNDED])]
    if source.random() < 0.2:
        code[source.randrange(len(code))] = source.choice([-1, 0, 99, -UNBOUNDED, UNBOUNDED])
    data = b"\xff" * 16 + source.randbytes(16) + b"ab" * 10
    classes = source.choice([bytes(range(256)), source.randbytes(256)])
    limits = source.choice([300, 20_000]), source.choice([30_000, 1 << 22])
    return _native.Automaton(words(code), data, classes, 2, source.randrange(31), *limits)


def call_at_random(seed):
    source = random.Random(seed)
    try:
        trie, automaton = random_trie(source), random_automaton(source)
        states = [automaton.start(False), automaton.start(True), -1, 0, 1, 10**6]
    except (ValueError, OverflowError):
        return "refused"
    outcome = "loaded"
    for _ in range(30):
        state = source.choice(states[:2] + states[-3:] if source.random() < 0.8 else states)
        with contextlib.suppress(ValueError, OverflowError):
            following = automaton.next_bytes(state) or b"a"
            states.append(automaton.step(state, bytes([source.choice(following)])))
            states.append(automaton.resume(state, words([0, 1, 7, -1]), source.choice(states)))
            states.append(automaton.relaxed(state))
            assert automaton.distance(state) >= 0
            assert automaton.is_complete(state) in (True, False)
            mask = automaton.mask(state, trie)
            assert 32 * len(mask) >= len(automaton.successors(state, trie))
            if any(mask):
                outcome = "allowed a token"
    return outcome


def test_any_calls_of_the_extension():
    shares = outcomes(st.integers(0, 2**32), 400, call_at_random)

    assert shares["allowed a token"] > 0.1 and shares["refused"] > 0.05
