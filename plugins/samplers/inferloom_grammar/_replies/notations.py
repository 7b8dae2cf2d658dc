"""The ways other than JSON in which formats write values."""

import functools

from inferloom.replies import ReplyFormat
from inferloom_grammar._expressions import (
    Expr,
    any_of,
    both,
    characters,
    either,
    repeat,
    sequence,
    text,
)
from inferloom_grammar._ranges import ANY, Ranges, complement, intersection, of_characters
from inferloom_grammar._regex import parse_regex
from inferloom_grammar._replies.spelling import ANY_TEXT, Spelling, not_starting_with, text_without
from inferloom_grammar._schema import json_text
from inferloom_grammar._schema.notation import JSON_STRING, Members, Notation, Quoting

_PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
_BARE_KEY = parse_regex(r"[^\x00-\x20:,{}\[\]]+( +[^\x00-\x20:,{}\[\]]+)*")
_BACKSLASH, _APOSTROPHE = text("\\"), text("'")


def _other_than(listed: str) -> Ranges:
    return intersection(ANY, complement(of_characters(listed)))


def _python_escapes(ranges: Ranges) -> Expr:
    """Those that JSON lacks, as Python writes them for what it cannot print."""
    forms = (("x", 0, 0xFF, 2), ("U", 0x10000, 0x10FFFF, 8))
    unprintable = intersection(ranges, json_text.NOT_PRINTABLE_ASCII)
    return any_of(
        sequence(_BACKSLASH, text(letter), json_text.hex_digits(low, high, digits))
        for letter, first, last, digits in forms
        for low, high in intersection(unprintable, ((first, last),))
    )


@functools.lru_cache(maxsize=1024)
def _in_double_quotes(ranges: Ranges) -> Expr:
    return either(json_text.string_character(ranges), _python_escapes(ranges))


@functools.lru_cache(maxsize=1024)
def _in_single_quotes(ranges: Ranges) -> Expr:
    def has(character: str) -> bool:
        return bool(intersection(ranges, of_characters(character)))

    quotes = [form for each, form in (("'", "\\'"), ('"', '"')) if has(each)]
    return either(_in_double_quotes(intersection(ranges, _other_than("'\""))), *map(text, quotes))


_PYTHON_STRINGS = (
    Quoting(
        opening=json_text.QUOTE,
        closing=json_text.QUOTE,
        character=_in_double_quotes,
        loose_character=either(json_text.ANY_CHARACTER, _python_escapes(ANY)),
    ),
    Quoting(opening=_APOSTROPHE, closing=_APOSTROPHE, character=_in_single_quotes),
)
_PYTHON = Notation(
    strings=_PYTHON_STRINGS,
    members=Members(keys=_PYTHON_STRINGS),
    aliases=_PYTHON_CONSTANTS,
    has_any_order=True,
)
_JSON = Notation(strings=(JSON_STRING,), has_any_order=True)


def notation_of(form: ReplyFormat, spelling: Spelling) -> Notation:
    if form.values != "bare keys":
        return _JSON if form.values == "json" else _PYTHON
    assert form.quotes
    quoted = unescaped(form.quotes, spelling)
    bare = Quoting(
        character=characters, allowed=not_starting_with(_BARE_KEY, text(form.quotes[0][0]))
    )
    return Notation(
        strings=(quoted,),
        members=Members(keys=(bare, quoted)),
        aliases=_PYTHON_CONSTANTS,
        has_any_order=True,
    )


def unescaped(quotes: tuple[str, str], spelling: Spelling) -> Quoting:
    opening, closing = map(spelling.exactly, quotes)
    return Quoting(
        opening=opening, closing=closing, character=characters, allowed=text_without(quotes[1])
    )


@functools.cache
def carelessly_quoted(followers: str) -> Expr:
    """Any string as LFM2's templates write it: line ends and inner quotes are not escaped."""
    escape = either(
        sequence(_BACKSLASH, characters(_other_than("uU"))),
        json_text.ANY_CHARACTER,
        _python_escapes(ANY),
    )
    escape = both(escape, sequence(_BACKSLASH, ANY_TEXT))
    found = []
    for quote in "'\"":
        quotes = repeat(text(quote), 1)
        ordinary = either(characters(_other_than("\\" + quote)), escape)
        after_quotes = either(characters(_other_than("\\" + quote + followers)), escape)
        content = repeat(either(ordinary, sequence(quotes, after_quotes)))
        found.append(sequence(text(quote), content, quotes))
    return any_of(found)
