"""Reads the keywords of one subschema that apply to a single type."""

import logging
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from inferloom_grammar._expressions import UNBOUNDED
from inferloom_grammar._limits import MAX_NESTING, GrammarError
from inferloom_grammar._schema import formats
from inferloom_grammar._schema.document import Document, Keyword, SchemaNode
from inferloom_grammar._schema.patterns import Pattern, format_pattern, regex_pattern
from inferloom_grammar._schema.shapes import (
    ANYTHING,
    NO_VALUE,
    Array,
    Bound,
    Constants,
    Contains,
    KeyRule,
    Number,
    Object,
    Shape,
    String,
    Term,
    conjunction,
    exact,
)

MAX_DIGITS = 1000
_TOO_LARGE = 10**MAX_DIGITS

_log = logging.getLogger("inferloom.grammar")

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_CONDITIONAL = frozenset({"anyOf", "oneOf", "if", "dependentSchemas", "dependencies"})
_JSON_NAMES: dict[type, str] = {dict: "an object", list: "an array", str: "a string"}


class Keywords:
    def __init__(self, document: Document):
        self.document = document
        self._patterns: dict[str, Pattern] = {}
        self._formats: dict[str, Pattern | None] = {}

    def value(self, node: SchemaNode, name: str, kind: type) -> Any:
        """A keyword that must be of one JSON type; empty if it is absent."""
        value = node.schema.get(name, kind())
        if not isinstance(value, kind):
            raise Keyword(node, name).malformed(_JSON_NAMES.get(kind, "true or false"))
        return value

    def term(self, node: SchemaNode, *segments: str | int) -> Term:
        if segments[0] not in node.schema:
            return ANYTHING
        child = self.document.child(node, *segments)
        if child.schema is False:
            return NO_VALUE
        return ANYTHING if child.schema in ({}, True) else (child,)

    def terms(self, node: SchemaNode, name: str) -> list[Term]:
        return [self.term(node, name, i) for i in range(len(self.value(node, name, list)))]

    def strings(self, keyword: Keyword, value: Any) -> tuple[str, ...]:
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise keyword.malformed("an array of strings")
        return tuple(dict.fromkeys(value))

    def own_shapes(self, node: SchemaNode) -> list[Shape]:
        given = node.schema.get("type", list(_TYPES))
        types = given if isinstance(given, list) else [given]
        if not all(name in _TYPES for name in types):
            raise Keyword(node, "type").malformed(f"one or more of {', '.join(_TYPES)}")
        shapes: list[Shape] = []
        constants: list[bool | None] = [True, False] if "boolean" in types else []
        if "null" in types:
            constants.append(None)
        if constants:
            shapes.append(Constants.of(constants))
        if "number" in types or "integer" in types:
            shapes.append(self._number(node, integer=None if "number" in types else True))
        readers = (("string", self._string), ("array", self._array), ("object", self._object))
        return shapes + [read(node) for name, read in readers if name in types]

    def _fraction(self, node: SchemaNode, name: str) -> Fraction:
        if type(node.schema[name]) not in (int, float):
            raise Keyword(node, name).malformed("a number")
        if abs(node.schema[name]) >= _TOO_LARGE:
            raise Keyword(node, name).refusal(f"it has over {MAX_DIGITS:,} digits")
        return exact(node.schema[name])

    def _count(self, node: SchemaNode, name: str, default: int) -> int:
        count = self._fraction(node, name) if name in node.schema else default
        if count < 0 or count.denominator != 1:
            raise Keyword(node, name).malformed("a whole number, 0 or more")
        return min(int(count), UNBOUNDED)

    def _bounds(self, node: SchemaNode, name: str, exclusive_name: str) -> Iterator[Bound]:
        exclusive = node.schema.get(exclusive_name, False)
        if name in node.schema:
            yield Bound(self._fraction(node, name), exclusive is True)  # a flag in draft 4
        if not isinstance(exclusive, bool):
            yield Bound(self._fraction(node, exclusive_name), True)

    def _number(self, node: SchemaNode, integer: bool | None) -> Number:
        multiples = []
        if "multipleOf" in node.schema:
            multiples.append((self._fraction(node, "multipleOf"), Keyword(node, "multipleOf")))
            if multiples[0][0] <= 0:
                raise multiples[0][1].malformed("above 0")
        highs = self._bounds(node, "maximum", "exclusiveMaximum")
        return Number(
            low=max(self._bounds(node, "minimum", "exclusiveMinimum"), default=None),
            high=min(highs, key=Bound.other_side, default=None),
            integer=integer,
            multiples=tuple(multiples),
        )

    def _pattern(self, keyword: Keyword, source: str) -> Pattern:
        if source not in self._patterns:
            try:
                self._patterns[source] = regex_pattern(source)
            except GrammarError as error:
                sentence = str(error).removesuffix(".")
                raise keyword.refusal(sentence[0].lower() + sentence[1:]) from None
        return self._patterns[source]

    def _format(self, node: SchemaNode) -> Pattern | None:
        name = self.value(node, "format", str)
        if name in formats.NOT_REGULAR:
            raise Keyword(node, "format").refusal(f"no grammar here describes {name!r}")
        if name not in self._formats:
            self._formats[name] = format_pattern(name) if name in formats.FORMATS else None
            if self._formats[name] is None:
                _log.warning("The format %.60r is no standard one, so it allows any string.", name)
        return self._formats[name]

    def _string(self, node: SchemaNode) -> String:
        patterns = []
        if "pattern" in node.schema:
            source = self.value(node, "pattern", str)
            patterns.append(self._pattern(Keyword(node, "pattern"), source))
        if "format" in node.schema and (pattern := self._format(node)):
            patterns.append(pattern)
        return String(
            low=self._count(node, "minLength", 0),
            high=self._count(node, "maxLength", UNBOUNDED),
            patterns=tuple(patterns),
        )

    def _array(self, node: SchemaNode) -> Array:
        schema = node.schema
        is_tuple = isinstance(schema.get("items"), list)  # before 2020-12
        if is_tuple and "prefixItems" in schema:
            raise Keyword(node, "items").malformed("a single schema beside 'prefixItems'")
        prefix = self.terms(node, "items" if is_tuple else "prefixItems")
        rest_name = "additionalItems" if is_tuple else "items"
        if rest_name not in schema and self.term(node, "unevaluatedItems"):
            rest_name = "unevaluatedItems"
            if schema.keys() & {"$ref", "allOf", "contains", *_CONDITIONAL}:
                raise Keyword(node, rest_name).refusal("other subschemas apply to the same array")
        rest = self.term(node, rest_name)
        if not is_tuple and self.document.draft < 2020:  # there, `items` covers every item
            prefix = [conjunction(term, rest) for term in prefix]
        contains = []
        if "contains" in schema:
            contains.append(
                Contains(
                    term=self.term(node, "contains"),
                    cause=Keyword(node, "contains"),
                    low=self._count(node, "minContains", 1),
                    high=self._count(node, "maxContains", UNBOUNDED),
                )
            )
        return Array(
            low=self._count(node, "minItems", 0),
            high=self._count(node, "maxItems", UNBOUNDED),
            prefix=tuple(prefix),
            rest=rest,
            contains=tuple(contains),
            unique=Keyword(node, "uniqueItems") if self.value(node, "uniqueItems", bool) else None,
        )

    def _key_patterns(self, node: SchemaNode) -> dict[str, Pattern]:
        keyword = Keyword(node, "patternProperties")
        sources = self.value(node, keyword.name, dict)
        return {source: self._pattern(keyword, source) for source in sources}

    def _rule_for_others(self, keyword: Keyword, nodes: list[SchemaNode]) -> KeyRule:
        return KeyRule(
            term=self.term(keyword.node, keyword.name),
            cause=keyword,
            except_names=frozenset(k for p in nodes for k in self.value(p, "properties", dict)),
            except_patterns=tuple(k for p in nodes for k in self._key_patterns(p).values()),
        )

    def _always_applied(self, keyword: Keyword) -> list[SchemaNode]:
        """The keyword's schema, and those that `allOf` and `$ref` add to it."""
        nodes = [keyword.node]
        for node in nodes:
            if node.schema.keys() & _CONDITIONAL or len(nodes) > 16 * MAX_NESTING:
                raise keyword.refusal("which keys are evaluated depends on the object")
            inner = [self.document.target(node)] if "$ref" in node.schema else []
            count = len(self.value(node, "allOf", list))
            inner += [self.document.child(node, "allOf", index) for index in range(count)]
            nodes += [p for p in inner if isinstance(p.schema, dict) and p not in nodes]
        return nodes

    def _key_rules(self, node: SchemaNode) -> Iterator[KeyRule]:
        keyword = Keyword(node, "patternProperties")
        for source, pattern in self._key_patterns(node).items():
            yield KeyRule(
                term=self.term(node, keyword.name, source), cause=keyword, pattern=pattern
            )
        if "additionalProperties" in node.schema:
            yield self._rule_for_others(Keyword(node, "additionalProperties"), [node])
        elif self.term(node, "unevaluatedProperties"):
            keyword = Keyword(node, "unevaluatedProperties")
            nodes = self._always_applied(keyword)
            catch_alls = {"additionalProperties", keyword.name}
            if not any(inner.schema.keys() & catch_alls for inner in nodes[1:]):
                yield self._rule_for_others(keyword, nodes)

    def _object(self, node: SchemaNode) -> Object:
        declared = tuple(self.value(node, "properties", dict))
        required = self.strings(Keyword(node, "required"), node.schema.get("required", []))
        is_closed = node.schema.get("additionalProperties") is False
        undeclared = set(required).difference(declared) if is_closed else None
        if undeclared and "patternProperties" not in node.schema:
            _log.warning(
                "No object fits the schema at %.300s: it requires the key %.60a, which is "
                "not among its properties, and allows no others.",
                node.path,
                min(undeclared),
            )
        return Object(
            low=self._count(node, "minProperties", 0),
            high=self._count(node, "maxProperties", UNBOUNDED),
            declared=declared,
            members={key: self.term(node, "properties", key) for key in declared},
            required=required,
            rules=tuple(rule for rule in self._key_rules(node) if rule.term),
            keys=self.term(node, "propertyNames"),
            low_cause=Keyword(node, "minProperties"),
            high_cause=Keyword(node, "maxProperties"),
        )
