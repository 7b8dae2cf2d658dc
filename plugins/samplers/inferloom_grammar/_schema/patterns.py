"""What `pattern` and `format` ask of a string.

Validators differ at the edges, such as whether `\\w` takes "é". So a pattern has two languages:
strings are generated from the strict one, and count as not matching only outside the lenient one.
"""

import enum
import functools
import json

from inferloom_grammar._automaton import Recognizer
from inferloom_grammar._expressions import Expr
from inferloom_grammar._regex import parse_regex
from inferloom_grammar._schema.formats import FORMATS
from inferloom_grammar._schema.json_text import string_character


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
    def __init__(self, strict: Expr, lenient_source: str):
        self.strict = strict
        self._lenient_source = lenient_source

    @functools.cached_property
    def lenient(self) -> Expr:
        return parse_regex(self._lenient_source, encode=string_character, search=True, lenient=True)

    @functools.cached_property
    def _recognizers(self) -> tuple[Recognizer, Recognizer]:
        return Recognizer(self.strict), Recognizer(self.lenient)

    def matches(self, string: str) -> Verdict:
        written = json.dumps(string, ensure_ascii=False)[1:-1].encode(errors="backslashreplace")
        return Verdict(sum(recognizer.matches(written) for recognizer in self._recognizers))


def regex_pattern(source: str) -> Pattern:
    return Pattern(parse_regex(source, encode=string_character, search=True), source)


@functools.cache
def _format_expression(name: str) -> Expr:
    return parse_regex(FORMATS[name].generated, encode=string_character)


def format_pattern(name: str) -> Pattern:
    return Pattern(_format_expression(name), FORMATS[name].necessary)
