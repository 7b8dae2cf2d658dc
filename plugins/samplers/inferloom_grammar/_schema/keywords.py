"""Reads the keywords of one subschema that speak of a single type."""

import logging
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from inferloom_grammar._expressions import UNBOUNDED
from inferloom_grammar._limits import MAX_NESTING, GrammarError
from inferloom_grammar._schema import formats
from inferloom_grammar._schema.document import Document, Keyword, Place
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
    exact,
    joined,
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

    def value(self, place: Place, name: str, kind: type) -> Any:
        """A keyword that must be of one JSON type; empty if it is absent."""
        value = place.schema.get(name, kind())
        if not isinstance(value, kind):
            raise Keyword(place, name).malformed(_JSON_NAMES.get(kind, "true or false"))
        return value

    def term(self, place: Place, *steps: str | int) -> Term:
        if steps[0] not in place.schema:
            return ANYTHING
        child = self.document.child(place, *steps)
        if child.schema is False:
            return NO_VALUE
        return ANYTHING if child.schema in ({}, True) else (child,)

    def terms(self, place: Place, name: str) -> list[Term]:
        return [self.term(place, name, i) for i in range(len(self.value(place, name, list)))]

    def strings(self, keyword: Keyword, value: Any) -> tuple[str, ...]:
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise keyword.malformed("an array of strings")
        return tuple(dict.fromkeys(value))

    def own_shapes(self, place: Place) -> list[Shape]:
        given = place.schema.get("type", list(_TYPES))
        types = given if isinstance(given, list) else [given]
        if not all(name in _TYPES for name in types):
            raise Keyword(place, "type").malformed(f"one or more of {', '.join(_TYPES)}")
        shapes: list[Shape] = []
        constants = [True, False] * ("boolean" in types) + [None] * ("null" in types)
        if constants:
            shapes.append(Constants.of(constants))
        if "number" in types or "integer" in types:
            shapes.append(self._number(place, integer=None if "number" in types else True))
        readers = (("string", self._string), ("array", self._array), ("object", self._object))
        return shapes + [read(place) for name, read in readers if name in types]

    def _fraction(self, place: Place, name: str) -> Fraction:
        if type(place.schema[name]) not in (int, float):
            raise Keyword(place, name).malformed("a number")
        if abs(place.schema[name]) >= _TOO_LARGE:
            raise Keyword(place, name).refusal(f"it has over {MAX_DIGITS:,} digits")
        return exact(place.schema[name])

    def _count(self, place: Place, name: str, default: int) -> int:
        count = self._fraction(place, name) if name in place.schema else default
        if count < 0 or count.denominator != 1:
            raise Keyword(place, name).malformed("a whole number, 0 or more")
        return min(int(count), UNBOUNDED)

    def _bounds(self, place: Place, name: str, exclusive_name: str) -> Iterator[Bound]:
        exclusive = place.schema.get(exclusive_name, False)
        if name in place.schema:
            yield Bound(self._fraction(place, name), exclusive is True)  # a flag in draft 4
        if not isinstance(exclusive, bool):
            yield Bound(self._fraction(place, exclusive_name), True)

    def _number(self, place: Place, integer: bool | None) -> Number:
        multiples = []
        if "multipleOf" in place.schema:
            multiples.append((self._fraction(place, "multipleOf"), Keyword(place, "multipleOf")))
            if multiples[0][0] <= 0:
                raise multiples[0][1].malformed("above 0")
        highs = self._bounds(place, "maximum", "exclusiveMaximum")
        return Number(
            low=max(self._bounds(place, "minimum", "exclusiveMinimum"), default=None),
            high=min(highs, key=Bound.other_side, default=None),
            integer=integer,
            multiples=tuple(multiples),
        )

    def _pattern(self, keyword: Keyword, source: str) -> Pattern:
        if source not in self._patterns:
            try:
                self._patterns[source] = regex_pattern(source)
            except GrammarError as error:
                raise keyword.refusal("t" + str(error)[1:-1]) from None
        return self._patterns[source]

    def _format(self, place: Place) -> Pattern | None:
        name = self.value(place, "format", str)
        if name in formats.NOT_REGULAR:
            raise Keyword(place, "format").refusal(f"no grammar here describes {name!r}")
        if name not in self._formats:
            self._formats[name] = format_pattern(name) if name in formats.FORMATS else None
            if self._formats[name] is None:
                _log.warning("The format %.60r is no standard one, so it allows any string.", name)
        return self._formats[name]

    def _string(self, place: Place) -> String:
        patterns = []
        if "pattern" in place.schema:
            source = self.value(place, "pattern", str)
            patterns.append(self._pattern(Keyword(place, "pattern"), source))
        if "format" in place.schema and (pattern := self._format(place)):
            patterns.append(pattern)
        return String(
            low=self._count(place, "minLength", 0),
            high=self._count(place, "maxLength", UNBOUNDED),
            patterns=tuple(patterns),
        )

    def _array(self, place: Place) -> Array:
        schema = place.schema
        is_tuple = isinstance(schema.get("items"), list)  # before 2020-12
        if is_tuple and "prefixItems" in schema:
            raise Keyword(place, "items").malformed("a single schema beside 'prefixItems'")
        prefix = self.terms(place, "items" if is_tuple else "prefixItems")
        rest_name = "additionalItems" if is_tuple else "items"
        if rest_name not in schema and self.term(place, "unevaluatedItems"):
            rest_name = "unevaluatedItems"
            if schema.keys() & {"$ref", "allOf", "contains", *_CONDITIONAL}:
                raise Keyword(place, rest_name).refusal("other subschemas apply to the same array")
        rest = self.term(place, rest_name)
        if not is_tuple and self.document.draft < 2020:  # `items` then knew of no prefix
            prefix = [joined(term, rest) for term in prefix]
        contains = []
        if "contains" in schema:
            contains.append(
                Contains(
                    term=self.term(place, "contains"),
                    cause=Keyword(place, "contains"),
                    low=self._count(place, "minContains", 1),
                    high=self._count(place, "maxContains", UNBOUNDED),
                )
            )
        return Array(
            low=self._count(place, "minItems", 0),
            high=self._count(place, "maxItems", UNBOUNDED),
            prefix=tuple(prefix),
            rest=rest,
            contains=tuple(contains),
            unique=Keyword(place, "uniqueItems")
            if self.value(place, "uniqueItems", bool)
            else None,
        )

    def _key_patterns(self, place: Place) -> dict[str, Pattern]:
        keyword = Keyword(place, "patternProperties")
        sources = self.value(place, keyword.name, dict)
        return {source: self._pattern(keyword, source) for source in sources}

    def _rule_for_others(self, keyword: Keyword, places: list[Place]) -> KeyRule:
        return KeyRule(
            term=self.term(keyword.place, keyword.name),
            cause=keyword,
            except_names=frozenset(k for p in places for k in self.value(p, "properties", dict)),
            except_patterns=tuple(k for p in places for k in self._key_patterns(p).values()),
        )

    def _always_applied(self, keyword: Keyword) -> list[Place]:
        """The keyword's schema, and those that `allOf` and `$ref` add to it."""
        places = [keyword.place]
        for place in places:
            if place.schema.keys() & _CONDITIONAL or len(places) > 16 * MAX_NESTING:
                raise keyword.refusal("which keys are evaluated depends on the object")
            inner = [self.document.target(place)] if "$ref" in place.schema else []
            count = len(self.value(place, "allOf", list))
            inner += [self.document.child(place, "allOf", index) for index in range(count)]
            places += [p for p in inner if isinstance(p.schema, dict) and p not in places]
        return places

    def _key_rules(self, place: Place) -> Iterator[KeyRule]:
        keyword = Keyword(place, "patternProperties")
        for source, pattern in self._key_patterns(place).items():
            yield KeyRule(
                term=self.term(place, keyword.name, source), cause=keyword, pattern=pattern
            )
        if "additionalProperties" in place.schema:
            yield self._rule_for_others(Keyword(place, "additionalProperties"), [place])
        elif self.term(place, "unevaluatedProperties"):
            keyword = Keyword(place, "unevaluatedProperties")
            places = self._always_applied(keyword)
            catch_alls = {"additionalProperties", keyword.name}
            if not any(inner.schema.keys() & catch_alls for inner in places[1:]):
                yield self._rule_for_others(keyword, places)

    def _object(self, place: Place) -> Object:
        declared = tuple(self.value(place, "properties", dict))
        required = self.strings(Keyword(place, "required"), place.schema.get("required", []))
        is_closed = place.schema.get("additionalProperties") is False
        if is_closed and "patternProperties" not in place.schema:
            for key in sorted(set(required).difference(declared))[:1]:
                _log.warning(
                    "No object fits the schema at %.300s: it requires the key %.60a, which is "
                    "not among its properties, and allows no others.",
                    place.path,
                    key,
                )
        return Object(
            low=self._count(place, "minProperties", 0),
            high=self._count(place, "maxProperties", UNBOUNDED),
            declared=declared,
            members={key: self.term(place, "properties", key) for key in declared},
            required=required,
            rules=tuple(rule for rule in self._key_rules(place) if rule.term),
            keys=self.term(place, "propertyNames"),
            low_cause=Keyword(place, "minProperties"),
            high_cause=Keyword(place, "maxProperties"),
        )
