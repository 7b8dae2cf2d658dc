import itertools
import random

import pytest

import inferloom
import inferloom_grammar
from support import assets, vocabularies
from support.grammars import (
    BYTES,
    Pieces,
    accepts,
    after,
    allowed,
    both_engines,
    compiled,
    draw,
    refusal,
    using,
)

END = 257

LANGUAGES = [
    ('root ::= root "," [a-c] | [a-c]', ["a", "a,b,c"], ["", "a,", "a,d"]),
    ('root ::= more [a-c] | [a-c]\nmore ::= root ","', ["a", "a,b,c"], ["", "a,", ",a"]),
    ('root ::= ("x"? "y"?)* "."', [".", "xyyx."], ["z", "xy"]),
    ('root ::= e root "b" | "a"\ne ::= | e', ["a", "abb"], ["b", "aa"]),
    ('root ::= "a" | "b" loop\nloop ::= "c" loop "d"', ["a"], ["b", "bc"]),
    # A greedy lexer would take the last "a", or all of "if", for the first rule.
    ('root ::= word "ab"\nword ::= [a-z]+', ["aab", "abab"], ["ab", "aba"]),
    ('root ::= key name\nkey ::= "i" | "if"\nname ::= "fy"', ["ify", "iffy"], ["if", "iy"]),
    ('root ::= "(" root ")" root | ""', ["", "(())()"], ["(", "())"]),
    ('root ::= "ab"{2} "c"{1,} "d"{ 0 , 2 } "e"{0}', ["ababc", "ababccdd"], ["abc", "ababcddd"]),
    ('root ::= "a"{2}{2}', ["aaaa"], ["aa", "aaaaaa"]),
    (r'root ::= "\n\r\t\\\"\[\]\-\x41\u00e9\U0001F680"', ['\n\r\t\\"[]-Aé🚀'], [""]),
    (r"root ::= [a-] [-b] [^\x00-a] [\]^] .", ["--b]\n", "abé^🚀"], ["b-b]x", "a-a]x"]),
    ('# c\r\nroot ::= # c\r\n "a" | # c\r\n "#" ( # c\r\n "b"\r\n)\r\n', ["a", "#b"], ["#"]),
    ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
    (
        'root ::= "<" x ">"\nx ::= %json {"items": {"$ref": "#"},\n"type": "array"}',
        ["<[[]]>"],
        ["<[1]>"],
    ),
]


@both_engines
@pytest.mark.parametrize(("source", "inside", "outside"), LANGUAGES)
def test_a_grammar_means_what_it_says(engine, source, inside, outside):
    grammar = compiled(engine, grammar=source)
    assert [text for text in inside + outside if accepts(grammar, text)] == inside


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            'root ::= "a"\n\nx ::= "b" vale\nvalue ::= "c"',
            "line 3, column 11: no rule is named 'vale'; did you mean 'value'",
        ),
        ('x ::= "a"', "no rule named 'root'"),
        ("", "no rule named 'root'"),
        ('root ::= "a', "column 10: this '\"' is never closed"),
        ('root ::= ("a"\n', "column 10: this '(' is never closed"),
        ("root ::= [a", "column 10: this '[' is never closed"),
        (r'root ::= "\d"', "column 11: there is no escape of 'd'"),
        (r'root ::= "\x4"', "2 hex digits"),
        (r'root ::= "\U00110000"', "U+10FFFF"),
        (r'root ::= "\ud83d"', "surrogate"),
        ('root = "a"', "column 6: expected '::='"),
        ('my_rule ::= "a"', "column 3: names cannot hold '_'"),
        ('root ::= "a"\n  | "b"', "line 2, column 3: expected the name of a rule but found '|'"),
        ('root ::= "a"{,3}', "{m,n}"),
        ('root ::= "a"{3,2}', "below the lower"),
        ('root ::= "a"{99999999999}', "at most"),
        (
            'root\xa0::= "a"',
            "column 5: expected '::=' after 'root' but found U+00A0 NO-BREAK SPACE",
        ),
        ('root ::=\xa0"a"', "column 9: unexpected U+00A0 NO-BREAK SPACE; write a plain space"),
        ('\u2003root ::= "a"', "found U+2003 EM SPACE; write a plain space"),
        ('root ::= ("a"\u200b)', "found U+200B ZERO WIDTH SPACE, which is invisible"),
        ('root ::= "a"{1,\u20602}', "column 16: unexpected U+2060 WORD JOINER"),
        ("root ::= “a”", '(U+201C LEFT DOUBLE QUOTATION MARK); write a straight "'),
        ("root ::= my\u2011rule", "(U+2011 NON-BREAKING HYPHEN); write - in its place"),
        ('root ::= %json {"const":\xa01}', "found U+00A0 NO-BREAK SPACE"),
        ("root ::= *", "nothing before it"),
        ('root ::= "a")', "column 13: unexpected ')'"),
        ('root ::= "a" root', "No text can satisfy the grammar"),
        ("root ::= <[999]>", "at most 257"),
        ("root ::= <[1,]>", "a token is written"),
        ("root ::= <think>", "not one token"),
        ('root ::= %json {"type": }', "column 25: %json needs valid JSON"),
        ('root ::= %json {"uniqueItems": true}', "column 10: 'uniqueItems' at #"),
    ],
)
def test_an_error_says_where_and_what(source, message):
    assert message in refusal(grammar=source)


@both_engines
def test_characters_split_over_tokens(engine):
    grammar = compiled(engine, grammar='root ::= [α-ω]{2} "🚀"')
    assert allowed(grammar.matcher()) == [0xCE, 0xCF]
    assert allowed(after(grammar, b"\xcf")) == list(range(0x80, 0x8A))
    assert allowed(after(grammar, "αω🚀".encode()[:-1])) == [0x80]
    assert allowed(after(grammar, "αω🚀")) == [END]


def test_any_character_is_exactly_valid_utf8():
    grammar = compiled(grammar="root ::= .")
    codes = [*range(0xD800), *range(0xE000, 0x110000, 64)]
    following = {}
    for encoded in (chr(code).encode() for code in codes):
        following.setdefault(b"", set()).add(encoded[0])
        following.setdefault(encoded[:1], set()).update(encoded[1:2] or [END])
    for start, expected in following.items():
        assert allowed(after(grammar, start)) == sorted(expected)


@both_engines
def test_token_items_match_whole_tokens_by_id(engine):
    tokenizer = Pieces(["a", "b", "ab", "<t>", "a<"])
    with using(engine):
        source = 'root ::= "a"? <t> !<[1-2,5]>* <[5]> .*'
        matcher = inferloom_grammar.compile(tokenizer, grammar=source).matcher()
    assert allowed(matcher) == [0, 3]  # not "a<", which spells only a start of the item
    assert matcher.accept(3)
    assert allowed(matcher) == [0, 3, 4, 5]
    assert not matcher.accept(1) and not matcher.accept(tokenizer.eos_token)
    assert matcher.accept(4) and matcher.accept(5)
    assert allowed(matcher) == [0, 4, tokenizer.eos_token]  # named tokens have no text any more


def test_an_end_token_can_be_the_last_item():
    grammar = compiled(grammar=f'root ::= "a" <[{END}]> | <[{END}]> "b"')
    assert allowed(grammar.matcher()) == [ord("a")]
    assert not grammar.matcher().accept(END)
    assert allowed(after(grammar, "a")) == [END]
    assert after(grammar, "a").accept(END)


@both_engines
def test_one_leading_space_is_dropped_where_decode_drops_it(engine):
    tokenizer = Pieces([" ", " a", "a", "  b", " b"], adds_leading_space=True)
    with using(engine):
        grammar = inferloom_grammar.compile(tokenizer, grammar='root ::= "a" "a"? | " b"')
    matcher = grammar.matcher()
    assert allowed(matcher) == [0, 1, 2, 3]
    assert matcher.accept(0)
    assert allowed(matcher) == allowed(grammar.matcher(drops_leading_space=False)) == [0, 2, 4]


def test_what_the_vocabulary_cannot_spell_is_left_out_or_named():
    tokenizer = Pieces(["a", "b", "é", "["])
    grammar = inferloom_grammar.compile(tokenizer, grammar='root ::= "a{" | "b" [é-ü] | "[ü"')
    assert allowed(grammar.matcher()) == [1]
    with pytest.raises(inferloom.InferloomError, match="no token for 'ü'"):
        inferloom_grammar.compile(tokenizer, grammar='root ::= "aü"')


def test_a_matcher_keeps_its_contract():
    matcher = inferloom_grammar.compile(Pieces(BYTES), choices=["a", "ab"]).matcher()
    mask = matcher.mask()
    assert mask.dtype == "uint32" and mask.shape == (9,)
    mask[:] = 0xFFFFFFFF
    assert not any(map(matcher.accept, [ord("b"), 256, END, -1, 258, 2**70]))
    assert allowed(matcher) == [ord("a")] and not matcher.is_complete()
    assert matcher.accept(ord("a")) and matcher.is_complete()
    twin = matcher.fork()
    assert matcher.accept(END) and matcher.is_complete()
    assert allowed(matcher) == [END] and allowed(twin) == [ord("b"), END]


EXAMPLES = {
    "arithmetic": ("1+(a2 *3)= 7\n", "1+=2\n"),
    "c": ("int f(int a){/* x */return a+1;}", "int f({}"),
    "chess": ("1. e4 e5\n2. Nf3 O-O-O+\n", "1. e9 e5\n"),
    "english": ("Hello, wide world!", "Hello,  world"),
    "japanese": ("こんにちは 世界。", "こんにちは world"),
    "json": ('{"a": [1.5e3, "é\\n", null],\n  "b": {}}', '{"a": 01}'),
    "json_arr": ('[\n{"a": 1},\n2]', "[1]"),
    "list": ("- one\n- twö\n", "- one\n\n"),
    "right-recursive-json": ('{"a": [1, "b \\" c", {"d": null}], "e": true}', "{}"),
}


def test_every_published_grammar_has_an_example():
    assert {path.stem for path in assets.shared_data("grammars").iterdir()} == set(EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_published_grammars_work(name):
    source = assets.shared_data(f"grammars/{name}.gbnf").read_text("utf-8")
    tokenizer = vocabularies.published("llama3")
    grammar = inferloom_grammar.compile(tokenizer, grammar=source)
    for text, expected in zip(EXAMPLES[name], (True, False), strict=True):
        matcher = grammar.matcher()
        tokens = [*tokenizer.encode_continuation(text), tokenizer.eos_token]
        assert all(t in allowed(matcher) and matcher.accept(t) for t in tokens) == expected
    draws = (draw(compiled(grammar=source), random.Random(seed)) for seed in range(20))
    drawn = [*itertools.islice(filter(None, draws), 3)]  # most draws of some grammars grow too long
    assert drawn and all(accepts(compiled("python", grammar=source), text) for text in drawn)
