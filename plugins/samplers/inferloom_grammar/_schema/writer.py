"""Turns a schema into expressions, with a rule for each set of arrays and objects."""

import math
from typing import Any

from inferloom_grammar._expressions import Expr, Rule, any_of, either, sequence
from inferloom_grammar._limits import GrammarError
from inferloom_grammar._schema import arrays, json_text, numbers, strings
from inferloom_grammar._schema.document import Document
from inferloom_grammar._schema.objects import ObjectWriter
from inferloom_grammar._schema.reader import Reader
from inferloom_grammar._schema.shapes import Array, Constants, Number, Object, Shape, Term

MAX_SCHEMA_DEPTH = 128
MAX_RULES = 20_000


def parse_schema(schema: Any) -> Expr:
    """The schema must be plain JSON, in which no array or object is shared."""
    _check_values(schema)
    try:
        return _Writer(Document(schema)).write()
    except RecursionError:  # each kind of nesting has a limit, but they can pile up
        raise GrammarError("The schema combines subschemas that nest too deeply.") from None


def _check_values(schema: Any) -> None:
    level = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        if any(isinstance(value, float) and not math.isfinite(value) for value in level):
            raise GrammarError("The schema holds NaN or an infinity, which JSON does not have.")
        nested = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        level = [value for values in nested for value in values if not isinstance(value, str)]
        if not level:
            return
    raise GrammarError(f"The schema nests deeper than the limit of {MAX_SCHEMA_DEPTH} levels.")


class _Writer:
    def __init__(self, document: Document):
        self.document = document
        self.reader = Reader(document)
        self.objects = ObjectWriter(self.value, self.reader)
        self.values: dict[tuple[Shape, ...], Expr] = {}
        self.unwritten: list[tuple[Rule, list[Array | Object]]] = []

    def write(self) -> Expr:
        root = self.value((self.document.root,))
        while self.unwritten:
            rule, shapes = self.unwritten.pop()
            rule.define(any_of(map(self.container, shapes)))
            if len(self.values) > MAX_RULES:
                raise GrammarError(f"The schema has more than the limit of {MAX_RULES:,} parts.")
        return root

    def value(self, term: Term) -> Expr:
        shapes = tuple(self.reader.shapes(term))
        if shapes not in self.values:
            parts = [self.scalar(s) for s in shapes if not isinstance(s, Array | Object)]
            if containers := [s for s in shapes if isinstance(s, Array | Object)]:
                parts.append(rule := Rule(may_inline=False))
                self.unwritten.append((rule, containers))
            self.values[shapes] = either(*parts)
        return self.values[shapes]

    def scalar(self, shape: Shape) -> Expr:
        if isinstance(shape, Constants):
            return any_of(map(json_text.constant, shape.certain()))
        if isinstance(shape, Number):
            return numbers.number(shape)
        assert not isinstance(shape, Array | Object)
        return sequence(json_text.QUOTE, strings.string_content(shape), json_text.QUOTE)

    def container(self, shape: Array | Object) -> Expr:
        if isinstance(shape, Array):
            return arrays.array(shape, self.value, self.reader)
        return self.objects.write(shape)
