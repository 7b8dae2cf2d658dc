"""Turns a schema into expressions, with a rule for each set of arrays and objects."""

import math
from collections.abc import Callable
from typing import Any

from inferloom_grammar._expressions import Expr, Rule, any_of, either
from inferloom_grammar._limits import GrammarError
from inferloom_grammar._schema import arrays, numbers, strings
from inferloom_grammar._schema.document import Document
from inferloom_grammar._schema.notation import JSON, Notation
from inferloom_grammar._schema.objects import ObjectWriter
from inferloom_grammar._schema.reader import Reader
from inferloom_grammar._schema.shapes import Array, Constants, Number, Object, Shape, Term

MAX_SCHEMA_DEPTH = 128
MAX_RULES = 20_000


def parse_schema(schema: Any) -> Expr:
    """The schema must be plain JSON, in which no array or object is shared."""
    return write_schema(schema, JSON, lambda writer: writer.value((writer.document.root,)))


def write_schema(schema: Any, notation: Notation, root: Callable[["Writer"], Expr]) -> Expr:
    _check_values(schema)
    try:
        writer = Writer(Document(schema), notation)
        written = root(writer)
        writer.define_rules()
    except RecursionError:  # each kind of nesting has a limit, but they can pile up
        raise GrammarError("The schema combines subschemas that nest too deeply.") from None
    return written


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


class Writer:
    def __init__(self, document: Document, notation: Notation):
        self.document = document
        self.reader = Reader(document)
        self._notation = notation
        self._objects = ObjectWriter(
            lambda term, key: self.value(term),
            self.reader,
            notation.members,
            notation.has_any_order,
        )
        self._values: dict[tuple[Shape, ...], Expr] = {}
        self._unwritten: list[tuple[Rule, list[Array | Object]]] = []

    def define_rules(self) -> None:
        while self._unwritten:
            rule, shapes = self._unwritten.pop()
            rule.define(any_of(map(self._container, shapes)))
            if len(self._values) > MAX_RULES:
                raise GrammarError(f"The schema has more than the limit of {MAX_RULES:,} parts.")

    def value(self, term: Term) -> Expr:
        return self.one_of(tuple(self.reader.shapes(term)))

    def one_of(self, shapes: tuple[Shape, ...]) -> Expr:
        if shapes not in self._values:
            parts = [self._scalar(s) for s in shapes if not isinstance(s, Array | Object)]
            if containers := [s for s in shapes if isinstance(s, Array | Object)]:
                parts.append(rule := Rule(may_inline=False))
                self._unwritten.append((rule, containers))
            self._values[shapes] = either(*parts)
        return self._values[shapes]

    def _scalar(self, shape: Shape) -> Expr:
        if isinstance(shape, Constants):
            return any_of(map(self._notation.constant, shape.certain()))
        if isinstance(shape, Number):
            return numbers.number(shape)
        assert not isinstance(shape, Array | Object)
        quotings = self._notation.strings
        return any_of(each.around(strings.string_content(shape, each)) for each in quotings)

    def _container(self, shape: Array | Object) -> Expr:
        if isinstance(shape, Array):
            return arrays.array(shape, self.value, self.reader, self._notation)
        return self._objects.write(shape)
