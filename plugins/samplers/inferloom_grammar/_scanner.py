"""A place in a source text, for the parsers of GBNF and regexes."""

import contextlib
import re
import unicodedata
from collections.abc import Iterator

from inferloom_grammar._expressions import UNBOUNDED
from inferloom_grammar._limits import MAX_NESTING, GrammarError, check_time
from inferloom_grammar._ranges import LAST_CODE_POINT

_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_QUANTIFIERS = {"*": (0, UNBOUNDED), "+": (1, UNBOUNDED), "?": (0, 1)}


def line_and_column(text: str, offset: int) -> str:
    line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    return f"line {line}, column {column}"


def _named(character: str) -> str:
    """Beyond ASCII with its name, since it may be invisible or look like another."""
    if character.isascii():
        return repr(character)
    name = f"U+{ord(character):04X} {unicodedata.name(character, '')}".rstrip()
    category = unicodedata.category(character)
    if category in ("Pi", "Pf"):
        return f'{character!r} ({name}); write a straight " in its place'
    if category == "Zs":
        return f"{name}; write a plain space in its place"
    if category == "Pd":
        return f"{character!r} ({name}); write - in its place"
    return f"{character!r} ({name})" if character.isprintable() else f"{name}, which is invisible"


class Scanner:
    def __init__(self, source: str, what: str):
        self.source = source
        self.what = what
        self.at = 0
        self.depth = 0

    def error(self, problem: str, at: int | None = None) -> GrammarError:
        place = line_and_column(self.source, self.at if at is None else at)
        return GrammarError(f"The {self.what} has an error at {place}: {problem}.")

    def peek(self) -> str:
        """The next character, or "" at the end."""
        return self.source[self.at : self.at + 1]

    def found(self) -> str:
        """The next character, for a message."""
        return _named(self.peek()) if self.peek() else "the end"

    def take(self, literal: str) -> bool:
        found = self.source.startswith(literal, self.at)
        if found:
            self.at += len(literal)
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.source, self.at)
        if found:
            self.at = found.end()
        return found

    def take_enclosed(self, opened: int) -> str:
        """Take the next character inside the quote or bracket at `opened`. There must be one."""
        character = self.peek()
        if not character:
            raise self.error(f"this {self.source[opened]!r} is never closed", opened)
        self.at += 1
        return character

    def hex_escape(self, letter: str) -> int | None:
        """The code point of an escape, from after its letter. None for any other letter."""
        if letter not in _HEX_DIGITS:
            return None
        start, width = self.at - 2, _HEX_DIGITS[letter]
        digits = self.match(re.compile(f"[0-9a-fA-F]{{{width}}}"))
        if not digits:
            raise self.error(f"\\{letter} must be followed by {width} hex digits", start)
        if int(digits[0], 16) > LAST_CODE_POINT:
            raise self.error("this escape is beyond the last character, U+10FFFF", start)
        return int(digits[0], 16)

    def bounds(self, braces: re.Pattern[str]) -> tuple[int, int] | None:
        """Read a repetition, if there is one. `braces` finds the low bound, comma and high one."""
        check_time()  # the parsers call this for every item
        start, sign = self.at, self.peek()
        if sign in _QUANTIFIERS:
            self.at += 1
            return _QUANTIFIERS[sign]
        found = self.match(braces) if sign == "{" else None
        if not found:
            return None
        low, comma, high = found.groups()
        if any(len(bound) > 10 or int(bound) >= UNBOUNDED for bound in (low, high) if bound):
            raise self.error(f"a bound may be at most {UNBOUNDED - 1:,}", start)
        if high and int(high) < int(low):
            raise self.error("the upper bound is below the lower one", start)
        if not comma:
            return int(low), int(low)
        return int(low), int(high) if high else UNBOUNDED

    @contextlib.contextmanager
    def group(self, opened: int) -> Iterator[None]:
        """Parse the inside of parentheses in the block; the closing one is taken after it."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise self.error(f"groups nest deeper than the limit of {MAX_NESTING}", opened)
        yield
        self.depth -= 1
        if not self.peek():
            self.take_enclosed(opened)  # raises "never closed"
        if not self.take(")"):
            raise self.error(f"expected ')' but found {self.found()}")
