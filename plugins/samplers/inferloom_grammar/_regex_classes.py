"""The character classes of regexes, on which ECMAScript and Python do not quite agree."""

import functools
import re
import unicodedata

import numpy as np

from inferloom_grammar._ranges import (
    BEYOND_ASCII,
    LAST_CODE_POINT,
    Ranges,
    complement,
    intersection,
    of_characters,
    union,
)

SHORTHANDS = frozenset("dDwWsS")

_SHARED_SPACE = (
    *of_characters(" \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000"),
    (0x2000, 0x200A),
)
_ECMASCRIPT: dict[str, Ranges] = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": union((*_SHARED_SPACE, (0xFEFF, 0xFEFF))),
}
_PYTHON_SPACE = union((*_SHARED_SPACE, (0x1C, 0x1F), (0x85, 0x85)))
_LONG_NAMES = {"Letter": "L", "Number": "N", "Mark": "M", "Punctuation": "P", "Symbol": "S"}


def _every_character() -> str:
    codes = np.arange(LAST_CODE_POINT + 1, dtype="<u4")
    return codes.tobytes().decode("utf-32-le", "surrogatepass")


@functools.cache
def _in_python(letter: str) -> Ranges:
    runs = re.finditer(f"\\{letter}+", _every_character())
    return tuple((run.start(), run.end() - 1) for run in runs)


@functools.cache
def _categories() -> dict[str, list[tuple[int, int]]]:
    names = np.array(list(map(unicodedata.category, _every_character())))
    starts = [0, *(np.flatnonzero(names[1:] != names[:-1]) + 1).tolist()]
    found: dict[str, list[tuple[int, int]]] = {}
    for start, end in zip(starts, [*starts[1:], len(names)], strict=True):
        for name in (names[start], names[start][0]):
            found.setdefault(str(name), []).append((start, end - 1))
    return found


def general_category(name: str) -> Ranges:
    """The characters of `\\p{name}`; none if it is no general category."""
    return union(_categories().get(_LONG_NAMES.get(name, name), ()))


def dot(*, lenient: bool) -> Ranges:
    return complement(of_characters("\n" if lenient else "\n\r\u2028\u2029"))


@functools.lru_cache(maxsize=256)
def character_class(listed: Ranges, shorthands: str, negated: bool, lenient: bool) -> Ranges:
    """What the class matches in both dialects or, if `lenient`, all that it does in either."""
    ecmascript, python = list(listed), list(listed)
    for shorthand in shorthands:
        letter, inverted = shorthand.lower(), shorthand.isupper()
        if letter == "s":
            in_python = _PYTHON_SPACE
        elif negated or inverted:
            in_python = _in_python(letter)
        else:  # a subset (strict) or a superset (lenient) will do, and saves a scan of Unicode
            in_python = _ECMASCRIPT[letter] + (BEYOND_ASCII if lenient else ())
        ecmascript += complement(_ECMASCRIPT[letter]) if inverted else _ECMASCRIPT[letter]
        python += complement(in_python) if inverted else in_python
    a, b = union(ecmascript), union(python)
    if negated:
        a, b = complement(a), complement(b)
    return union(a + b) if lenient else intersection(a, b)
