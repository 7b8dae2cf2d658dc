"""How JSON writes whitespace, and the characters of a string."""

import functools
from collections.abc import Iterator

from inferloom_grammar._expressions import (
    Expr,
    any_of,
    characters,
    either,
    repeat,
    sequence,
    text,
)
from inferloom_grammar._ranges import (
    ANY,
    Ranges,
    complement,
    digit_ranges,
    intersection,
    of_characters,
    union,
)

MAX_WHITESPACE = 24

WHITESPACE = repeat(characters(of_characters(" \t\n\r")), 0, MAX_WHITESPACE)
QUOTE = text('"')
COMMA = sequence(text(","), WHITESPACE)
COLON = sequence(WHITESPACE, text(":"), WHITESPACE)

_UNESCAPED = complement(union([(0, 0x1F), *of_characters('"\\')]))
NOT_PRINTABLE_ASCII = intersection(ANY, complement(((0x20, 0x7E),)))
_SHORT_ESCAPES = dict(zip('"\\\b\f\n\r\t', '"\\bfnrt', strict=True))


@functools.cache
def _hex_digit(low: int, high: int) -> Expr:
    digits = "0123456789abcdef"[low : high + 1]
    return characters(of_characters(digits + digits.upper()))


def hex_digits(low: int, high: int, count: int = 4) -> Expr:
    blocks = digit_ranges(low, high, 16, count)
    return any_of(sequence(*(_hex_digit(*digit) for digit in block)) for block in blocks)


def _after_backslash_u(ranges: Ranges) -> Iterator[Expr]:
    for low, high in intersection(ranges, ((0, 0xFFFF),)):
        yield hex_digits(low, high)
    for low, high in intersection(ranges, ((0x10000, 0x10FFFF),)):
        for (a, b), (c, d) in digit_ranges(low - 0x10000, high - 0x10000, 1024, 2):
            leading = hex_digits(0xD800 + a, 0xD800 + b)
            yield sequence(leading, text("\\u"), hex_digits(0xDC00 + c, 0xDC00 + d))


def _literal_or_escaped(ranges: Ranges, by_number: Ranges, short: dict[str, str]) -> Expr:
    letters = [short[c] for c in short if any(a <= ord(c) <= b for a, b in ranges)]
    numbered = sequence(text("u"), any_of(_after_backslash_u(intersection(ranges, by_number))))
    escape = sequence(text("\\"), either(characters(of_characters(letters)), numbered))
    return either(characters(intersection(ranges, _UNESCAPED)), escape)


@functools.lru_cache(maxsize=1024)
def string_character(ranges: Ranges) -> Expr:
    """One of these characters inside a string. Printable ASCII is never a `\\u` escape."""
    return _literal_or_escaped(ranges, NOT_PRINTABLE_ASCII, _SHORT_ESCAPES)


ANY_CHARACTER = _literal_or_escaped(ANY, ANY, {**_SHORT_ESCAPES, "/": "/"})
"""Literal or escaped in any way that JSON allows, but never half of a surrogate pair."""
