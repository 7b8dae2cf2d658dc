"""Long lists of alternatives are exact, and cost in proportion to their length."""

import itertools
import json
import random
import re

import pytest

import inferloom_grammar
from inferloom_grammar import _limits
from support.grammars import BYTES, Pieces, accepts, after, allowed, both_engines, compiled, refusal

LETTERS = "abcdefghijklmnopqrstuvwxyz"
PAIRS = Pieces(BYTES + [a + b for a in LETTERS for b in LETTERS])

SPELLINGS = {
    "choices": list,
    "regex": lambda words: "|".join(map(re.escape, words)),
    "grammar": lambda words: "root ::= " + " | ".join(map(quoted, words)),
    "json_schema": lambda words: {"enum": words},
}


def quoted(word):
    return json.dumps(word, ensure_ascii=False)


def random_words(count, letters=LETTERS, lengths=(8, 8)):
    rng = random.Random(count)
    return ["".join(rng.choices(letters, k=rng.randint(*lengths))) for _ in range(count)]


def check_masks_along(word, texts, matcher, tokenizer):
    texts, word = [text.encode() for text in texts], word.encode()
    for end in range(len(word) + 1):
        rests = {text[end : end + 2] for text in texts if text.startswith(word[:end])}
        pieces = rests | {rest[:1] for rest in rests}
        expected = {tokenizer.ids[piece] for piece in pieces if piece in tokenizer.ids}
        assert set(allowed(matcher)) == expected | (
            {tokenizer.eos_token} if b"" in rests else set()
        )
        assert end == len(word) or matcher.accept(word[end])


def test_70_000_choices_are_exact():
    words = random_words(70_000)
    grammar = inferloom_grammar.compile(PAIRS, choices=words)
    check_masks_along(words[-1], words, grammar.matcher(), PAIRS)


@pytest.mark.parametrize("kind", SPELLINGS)
def test_ten_times_the_alternatives_take_ten_times_the_memory_and_no_more_work(kind, monkeypatch):
    monkeypatch.setattr(_limits, "MAX_WORK", 50_000)
    sizes = []
    for count in (700, 7000):
        words = random_words(count)
        grammar = inferloom_grammar.compile(PAIRS, **{kind: SPELLINGS[kind](words)})
        texts = list(map(quoted, words)) if kind == "json_schema" else words
        check_masks_along(texts[0], texts, grammar.matcher(), PAIRS)
        sizes.append(grammar._cache.automaton.size())
    assert sizes[1] < 16 * sizes[0]  # its tables grow by doubling


@both_engines
@pytest.mark.parametrize("kind", SPELLINGS)
def test_alternatives_may_be_empty_repeated_or_prefixes_of_each_other(kind, engine):
    letters = "a.éè🚀"
    words = random_words(400, letters, (0, 4))
    grammar = compiled(engine, **{kind: SPELLINGS[kind](words)})
    spell = quoted if kind == "json_schema" else str
    every = ["".join(each) for n in range(5) for each in itertools.product(letters, repeat=n)]
    assert {word for word in every if accepts(grammar, spell(word))} == set(words)


def test_alternatives_may_go_on_with_anything_after_a_shared_start():
    starts, ends = ["", "ab", "abb", "[ab]", "(ab)?"], ["", "a*", "b+a", "(a|bb)", "ba{2}", "[^a]"]
    rng = random.Random(0)
    for _ in range(10):
        parts = ["".join(map(rng.choice, (starts, ends, ["c", "cc", "ca"]))) for _ in range(120)]
        pattern = "|".join(parts)
        grammar = compiled(regex=pattern)
        for text in (
            "".join(each) for n in range(7) for each in itertools.product("abc", repeat=n)
        ):
            assert accepts(grammar, text) == bool(re.fullmatch(pattern, text)), (pattern, text)


def test_alternatives_may_start_with_their_own_rule():
    others = " | ".join(f'sum "{letter}" sum | "({letter}" sum ")"' for letter in LETTERS)
    grammar = compiled(grammar=f'root ::= sum\nsum ::= other\nother ::= "1" | {others}')
    assert accepts(grammar, "1a(z1b1)q1") and not accepts(grammar, "1a(z1b)")


def test_a_tree_may_be_deeper_than_the_stack():
    grammar = compiled(choices=["a" * count + "b" for count in range(1500)])
    assert allowed(after(grammar, "a" * 1498)) == list(b"ab")
    assert allowed(after(grammar, "a" * 1499)) == list(b"b")


def test_choices_that_the_vocabulary_cannot_write_lead_nowhere():
    tokenizer = Pieces(["a", "b"])
    choices = [f"a{number}" for number in range(40)] + ["bb"]
    assert allowed(inferloom_grammar.compile(tokenizer, choices=choices).matcher()) == [1]


def test_one_choice_too_many_is_refused():
    assert "limit of 100,000" in refusal(choices=map(str, range(100_001)))
