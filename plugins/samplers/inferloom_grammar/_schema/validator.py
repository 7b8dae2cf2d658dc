"""Tells whether a value belongs to a shape, and whether a shape is certainly empty."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from inferloom_grammar._automaton import Recognizer
from inferloom_grammar._expressions import both
from inferloom_grammar._limits import check_time
from inferloom_grammar._schema.document import UnsupportedSchema
from inferloom_grammar._schema.patterns import Pattern, Verdict
from inferloom_grammar._schema.shapes import (
    NO_VALUE,
    Array,
    Constants,
    Counted,
    KeyRule,
    Not,
    Number,
    Object,
    Shape,
    String,
    Term,
    conjunction,
    equality_key,
    exact,
)

_MAX_EMPTINESS_DEPTH = 3
_TYPES: dict[type, type] = {int: Number, float: Number, str: String, list: Array, dict: Object}


class Validator:
    def __init__(self, shapes_of: Callable[[Term], list[Shape]]):
        self._shapes_of = shapes_of
        self._depth = 0
        self._are_disjoint = functools.cache(_are_disjoint)  # `oneOf` repeats pairs

    def satisfies(self, term: Term, value: Any) -> Verdict:
        verdict = Verdict.YES
        for conjunct in term:
            if isinstance(conjunct, Not):
                verdict = min(verdict, self.satisfies(conjunct.term, value).negated())
            else:
                admitted = (self.admits(shape, value) for shape in self._shapes_of((conjunct,)))
                verdict = min(verdict, max(admitted, default=Verdict.NO))
        return verdict

    def admits(self, shape: Shape, value: Any) -> Verdict:
        check_time()
        if isinstance(shape, Constants):
            found = shape.values.get(equality_key(value))
            return found.verdict if found else Verdict.NO
        if _TYPES.get(type(value)) is not type(shape):
            return Verdict.NO
        if isinstance(shape, Number):
            return Verdict.of(_admits_number(shape, value))
        if not shape.low <= len(value) <= shape.high:
            return Verdict.NO
        if isinstance(shape, String):
            return min(_string_verdicts(shape, value))
        if isinstance(shape, Array):
            return min(self._array_verdicts(shape, value))
        return min(self._object_verdicts(shape, value))

    def _array_verdicts(self, shape: Array, items: list[Any]) -> Iterator[Verdict]:
        yield Verdict.of(not shape.unique or len(set(map(equality_key, items))) == len(items))
        yield from (self.satisfies(shape.item(index), item) for index, item in enumerate(items))
        for contains in shape.contains:
            verdicts = [self.satisfies(contains.term, item) for item in items[contains.start :]]
            fewest, most = verdicts.count(Verdict.YES), len(verdicts) - verdicts.count(Verdict.NO)
            surely = contains.low <= fewest and most <= contains.high
            possibly = contains.low <= most and fewest <= contains.high
            yield Verdict(surely + possibly)

    def _object_verdicts(self, shape: Object, members: dict[str, Any]) -> Iterator[Verdict]:
        yield Verdict.of(all(key in members for key in shape.required))
        for key, item in members.items():
            yield self.satisfies(shape.keys, key)
            yield self.satisfies(shape.members.get(key, ()), item)
            for rule in shape.rules:
                yield max(rule.covers(key).negated(), self.satisfies(rule.term, item))
        for rule in shape.witnesses:
            found = (min(rule.covers(k), self.satisfies(rule.term, v)) for k, v in members.items())
            yield max(found, default=Verdict.NO)

    def are_disjoint(self, shape: Shape, other: Shape) -> bool:
        """Whether both are string shapes with patterns that no string can match together."""
        if not (isinstance(shape, String) and isinstance(other, String)):
            return False
        return any(self._are_disjoint(a, b) for a in shape.patterns for b in other.patterns)

    def is_empty(self, shape: Shape) -> bool:
        """True only if it is certain. What is missed here costs time, not correctness."""
        if isinstance(shape, Number):
            return bool(shape.low and shape.high and shape.low >= shape.high.other_side())
        if isinstance(shape, Counted) and shape.low > shape.high:
            return True
        if isinstance(shape, Array):
            needed = range(min(shape.low, len(shape.prefix) + 1))
            return any(self._has_no_value(shape.item(index)) for index in needed) or any(
                c.low
                and c.start >= len(shape.prefix)
                and self._has_no_value(conjunction(shape.rest, c.term))
                for c in shape.contains
            )
        if isinstance(shape, Object):
            return (
                len(shape.required) > shape.high
                or any(self._has_no_value(shape.member(key)) for key in shape.required)
                or any(self._has_no_witness(shape, witness) for witness in shape.witnesses)
            )
        return False

    def _has_no_witness(self, shape: Object, witness: KeyRule) -> bool:
        return shape.is_closed() and all(
            self._has_no_value(conjunction(shape.member(key), witness.term))
            for key in shape.names()
            if witness.covers(key)
        )

    def _has_no_value(self, term: Term) -> bool:
        if term == NO_VALUE:
            return True
        if len(term) < 2 or self._depth >= _MAX_EMPTINESS_DEPTH:
            return False
        if any(isinstance(conjunct, Not) and set(conjunct.term) <= set(term) for conjunct in term):
            return True
        self._depth += 1
        try:
            return not self._shapes_of(term)
        except UnsupportedSchema:
            # The term may lead to a schema that is still being read. A real fault is raised
            # again when the writer reaches it.
            return False
        finally:
            self._depth -= 1


def _are_disjoint(a: Pattern, b: Pattern) -> bool:
    return Recognizer(both(a.lenient(), b.lenient())).matches_nothing()


def _admits_number(shape: Number, value: int | float) -> bool:
    number, low, high = exact(value), shape.low, shape.high
    return (
        (not low or (number > low.value if low.exclusive else number >= low.value))
        and (not high or (number < high.value if high.exclusive else number <= high.value))
        and shape.integer in (None, number.denominator == 1)
        and all(number % divisor == 0 for divisor, _ in shape.multiples)
        and all(number % divisor != 0 for divisor, _ in shape.non_multiples)
    )


def _string_verdicts(shape: String, value: str) -> Iterator[Verdict]:
    yield Verdict.of(value not in shape.excluded)
    yield from (pattern.matches(value) for pattern in shape.patterns)
    yield from (pattern.matches(value).negated() for pattern in shape.non_patterns)
