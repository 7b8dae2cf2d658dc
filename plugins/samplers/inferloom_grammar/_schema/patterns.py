"""What `pattern` and `format` ask of a string.

Validators differ at the edges, such as whether `\\w` takes "é". So a pattern has two languages:
strings are generated from the narrow one, and count as not matching only outside the wide one.
"""

import enum
import functools
import json

from inferloom_grammar._engine import Recognizer
from inferloom_grammar._expressions import Expr
from inferloom_grammar._regex import parse_regex
from inferloom_grammar._schema.formats import FORMATS
from inferloom_grammar._schema.spelling import spelled


class Verdict(enum.IntEnum):
    """`min` is "and", and `max` is "or"."""

    NO = 0
    MAYBE = 1
    YES = 2

    @staticmethod
    def of(certainty: bool) -> "Verdict":
        return Verdict.YES if certainty else Verdict.NO

    def negated(self) -> "Verdict":
        return Verdict(Verdict.YES - self)


class Pattern:
    def __init__(self, narrow: Expr, wide_source: str):
        self.narrow = narrow
        self._wide_source = wide_source

    @functools.cached_property
    def wide(self) -> Expr:
        return parse_regex(self._wide_source, spell=spelled, search=True, generous=True)

    @functools.cached_property
    def _recognizers(self) -> tuple[Recognizer, Recognizer]:
        return Recognizer(self.narrow), Recognizer(self.wide)

    def matches(self, string: str) -> Verdict:
        written = json.dumps(string, ensure_ascii=False)[1:-1].encode(errors="backslashreplace")
        return Verdict(sum(recognizer.matches(written) for recognizer in self._recognizers))


def regex_pattern(source: str) -> Pattern:
    return Pattern(parse_regex(source, spell=spelled, search=True), source)


@functools.cache
def _format_expression(name: str) -> Expr:
    return parse_regex(FORMATS[name].generated, spell=spelled)


def format_pattern(name: str) -> Pattern:
    return Pattern(_format_expression(name), FORMATS[name].telltale)
