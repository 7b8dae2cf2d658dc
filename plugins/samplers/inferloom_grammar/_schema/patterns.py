"""What `pattern` and `format` ask of a string.

Validators differ at the edges, such as whether `\\w` takes "é". So a pattern has two languages:
strings are generated from the strict one, and count as not matching only outside the lenient one.
"""

import enum
import functools
import json
from collections.abc import Callable
from typing import TypeAlias

from inferloom_grammar._automaton import Recognizer
from inferloom_grammar._expressions import Expr
from inferloom_grammar._ranges import Ranges
from inferloom_grammar._regex import parse_regex
from inferloom_grammar._schema.formats import FORMATS
from inferloom_grammar._schema.json_text import string_character

Encode: TypeAlias = Callable[[Ranges], Expr]


class Verdict(enum.IntEnum):
    """Three-valued logic, with MAYBE where validators differ. `min` is "and"; `max` is "or"."""

    NO = 0
    MAYBE = 1
    YES = 2

    @staticmethod
    def of(certainty: bool) -> "Verdict":
        return Verdict.YES if certainty else Verdict.NO

    def negated(self) -> "Verdict":
        return Verdict(Verdict.YES - self)


class Pattern:
    """Its languages take the function that spells a character, which is JSON's by default."""

    def __init__(self, strict: Callable[[Encode], Expr], lenient_source: str):
        self._strict = functools.cache(strict)
        self._lenient = functools.cache(
            lambda encode: parse_regex(lenient_source, encode=encode, search=True, lenient=True)
        )

    def strict(self, encode: Encode = string_character) -> Expr:
        return self._strict(encode)

    def lenient(self, encode: Encode = string_character) -> Expr:
        return self._lenient(encode)

    @functools.cached_property
    def _recognizers(self) -> tuple[Recognizer, Recognizer]:
        return Recognizer(self.strict()), Recognizer(self.lenient())

    def matches(self, string: str) -> Verdict:
        written = json.dumps(string, ensure_ascii=False)[1:-1].encode(errors="backslashreplace")
        return Verdict(sum(recognizer.matches(written) for recognizer in self._recognizers))


def regex_pattern(source: str) -> Pattern:
    pattern = Pattern(lambda encode: parse_regex(source, encode=encode, search=True), source)
    pattern.strict()  # a wrong regex is refused here, where its keyword is known
    return pattern


@functools.cache
def _format_expression(name: str, encode: Encode) -> Expr:
    return parse_regex(FORMATS[name].generated, encode=encode)


def format_pattern(name: str) -> Pattern:
    return Pattern(functools.partial(_format_expression, name), FORMATS[name].necessary)
