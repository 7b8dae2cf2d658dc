"""Intersections and complements of shapes of one type. Both are exact."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TypeVar

import attrs

from inferloom_grammar._expressions import UNBOUNDED
from inferloom_grammar._schema.document import Keyword
from inferloom_grammar._schema.shapes import (
    NO_VALUE,
    Array,
    Bound,
    Constants,
    Contains,
    Counted,
    Number,
    Object,
    Shape,
    String,
    conjunction,
    exact,
    negated,
)

_T = TypeVar("_T")


def _merged(a: tuple[_T, ...], b: tuple[_T, ...]) -> tuple[_T, ...]:
    return tuple(dict.fromkeys(a + b)) if a and b else a or b


def intersect(a: Shape, b: Shape) -> Shape | None:
    """None where the types differ. Neither may be `Constants`."""
    if isinstance(a, Number) and isinstance(b, Number):
        return _intersect_numbers(a, b)
    if type(a) is not type(b) or not (isinstance(a, Counted) and isinstance(b, Counted)):
        return None
    low, high = max(a.low, b.low), min(a.high, b.high)
    if isinstance(a, String) and isinstance(b, String):
        return String(
            low=low,
            high=high,
            patterns=_merged(a.patterns, b.patterns),
            non_patterns=_merged(a.non_patterns, b.non_patterns),
            excluded=a.excluded | b.excluded,
        )
    if isinstance(a, Array) and isinstance(b, Array):
        indices = range(max(len(a.prefix), len(b.prefix)))
        return Array(
            low=low,
            high=high,
            prefix=tuple(conjunction(a.item(index), b.item(index)) for index in indices),
            rest=conjunction(a.rest, b.rest),
            contains=_merged(a.contains, b.contains),
            unique=a.unique or b.unique,
        )
    assert isinstance(a, Object) and isinstance(b, Object)
    shared = {
        key: conjunction(a.members[key], b.members[key]) for key in b.members if key in a.members
    }
    return Object(
        low=low,
        high=high,
        declared=_merged(a.declared, b.declared),
        members={**a.members, **b.members, **shared},
        required=_merged(a.required, b.required),
        rules=_merged(a.rules, b.rules),
        witnesses=_merged(a.witnesses, b.witnesses),
        keys=conjunction(a.keys, b.keys),
        low_cause=a.low_cause if a.low > b.low else b.low_cause,
        high_cause=a.high_cause if a.high < b.high else b.high_cause,
    )


def _intersect_numbers(a: Number, b: Number) -> Number | None:
    if {a.integer, b.integer} == {True, False}:
        return None
    highs = filter(None, [a.high, b.high])
    return Number(
        low=max(filter(None, [a.low, b.low]), default=None),
        high=min(highs, key=lambda bound: (bound.value, not bound.exclusive), default=None),
        integer=b.integer if a.integer is None else a.integer,
        multiples=_merged(a.multiples, b.multiples),
        non_multiples=_merged(a.non_multiples, b.non_multiples),
    )


def complement(shape: Shape, cause: Keyword) -> Iterable[Shape]:
    """The other values of the same type, one shape for each way to fail. They may overlap."""
    if isinstance(shape, Number):
        return _other_numbers(shape, cause)
    if isinstance(shape, String):
        return _other_strings(shape)
    if isinstance(shape, Array):
        return _other_arrays(shape, cause)
    assert isinstance(shape, Object)
    return _other_objects(shape, cause)


def others_than(constants: Constants, like: Shape, cause: Keyword) -> Iterable[Shape]:
    """The values of one shape's type that are none of the constants."""
    values = [constant.value for constant in constants.values.values()]
    if isinstance(like, String):
        return [String(excluded=frozenset(value for value in values if isinstance(value, str)))]
    if isinstance(like, Number):
        gaps = sorted(Bound(exact(value), True) for value in values if type(value) in (int, float))
        return [Number(low=low, high=high) for low, high in pairwise([None, *gaps, None])]
    if any(
        value for value in values if isinstance(value, list if isinstance(like, Array) else dict)
    ):
        raise cause.refusal("it rules out single arrays or objects")
    return [Array(low=1) if isinstance(like, Array) else Object(low=1, low_cause=cause)]


def _other_counts(low: int, high: int) -> Iterator[tuple[int, int]]:
    if low > 0:
        yield 0, low - 1
    if high < UNBOUNDED:
        yield high + 1, UNBOUNDED


def _other_numbers(shape: Number, cause: Keyword) -> Iterator[Shape]:
    if shape.low:
        yield Number(high=shape.low.other_side())
    if shape.high:
        yield Number(low=shape.high.other_side())
    if shape.integer is not None:
        yield Number(integer=not shape.integer)
    yield from (Number(non_multiples=((divisor, cause),)) for divisor, _ in shape.multiples)
    yield from (Number(multiples=((divisor, cause),)) for divisor, _ in shape.non_multiples)


def _other_strings(shape: String) -> Iterator[Shape]:
    yield from (String(low=low, high=high) for low, high in _other_counts(shape.low, shape.high))
    yield from (String(non_patterns=(pattern,)) for pattern in shape.patterns)
    yield from (String(patterns=(pattern,)) for pattern in shape.non_patterns)
    if shape.excluded:
        yield Constants.of(sorted(shape.excluded))


def _other_arrays(shape: Array, cause: Keyword) -> Iterator[Shape]:
    if shape.unique:
        raise cause.refusal("it asks for arrays that break 'uniqueItems'")
    yield from (Array(low=low, high=high) for low, high in _other_counts(shape.low, shape.high))
    for index, term in enumerate(shape.prefix):
        if term:
            yield Array(low=index + 1, prefix=(*[()] * index, negated(term, cause)))
    start = len(shape.prefix)
    if shape.rest == NO_VALUE:
        yield Array(low=start + 1)
    elif shape.rest:
        failing = Contains(term=negated(shape.rest, cause), cause=cause, start=start)
        yield Array(contains=(failing,))
    for contains in shape.contains:
        for low, high in _other_counts(contains.low, contains.high):
            if high == 0:
                yield Array(prefix=((),) * contains.start, rest=negated(contains.term, cause))
            else:
                yield Array(contains=(attrs.evolve(contains, low=low, high=high, cause=cause),))


def _other_objects(shape: Object, cause: Keyword) -> Iterator[Shape]:
    if shape.keys:
        raise cause.refusal("it asks for objects that break 'propertyNames'")
    for low, high in _other_counts(shape.low, shape.high):
        yield Object(low=low, high=high, low_cause=cause, high_cause=cause)
    for key in dict.fromkeys([*shape.required, *shape.members]):
        failing = negated(shape.members.get(key, ()), cause)
        if key in shape.required:
            yield Object(members={key: failing})
        elif failing != NO_VALUE:
            yield Object(members={key: failing}, required=(key,))
    for rule in shape.rules:
        yield Object(witnesses=(attrs.evolve(rule, term=negated(rule.term, cause), cause=cause),))
    for rule in shape.witnesses:
        yield Object(rules=(attrs.evolve(rule, term=negated(rule.term, cause), cause=cause),))
