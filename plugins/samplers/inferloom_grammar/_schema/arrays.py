"""The expression for an array shape. It is built backwards, from the closing bracket."""

import functools
from collections.abc import Callable, Hashable

from inferloom_grammar._expressions import (
    NOTHING,
    UNBOUNDED,
    Expr,
    Rule,
    any_of,
    either,
    repeat,
    sequence,
    text,
)
from inferloom_grammar._schema.json_text import COMMA, WHITESPACE
from inferloom_grammar._schema.notation import Notation
from inferloom_grammar._schema.reader import Reader
from inferloom_grammar._schema.shapes import (
    Array,
    Constants,
    Term,
    conjunction,
    equality_key,
    negated,
)

MAX_UNIQUE_VALUES = 10
MAX_COUNTING_STATES = 2000

_OPEN, _CLOSE = sequence(text("["), WHITESPACE), text("]")


def array(shape: Array, value: Callable[[Term], Expr], reader: Reader, notation: Notation) -> Expr:
    if shape.unique and shape.high > 1:
        return _distinct(shape, reader, notation)
    if shape.contains:
        return _counting(shape, value)
    count = min(len(shape.prefix), shape.high)
    items = NOTHING
    if shape.high > count:
        item = sequence(value(shape.rest), WHITESPACE)
        high = UNBOUNDED if shape.high == UNBOUNDED else shape.high - count - 1
        more = repeat(sequence(COMMA, item), max(shape.low - count - 1, 0), high)
        items = sequence(item, more, _CLOSE)
    for index in reversed(range(count)):
        after = either(_close_if(index + 1 >= shape.low), sequence(COMMA, items))
        items = sequence(value(shape.prefix[index]), WHITESPACE, after)
    return sequence(_OPEN, either(_close_if(shape.low == 0), items))


def _close_if(condition: bool) -> Expr:
    return _CLOSE if condition else NOTHING


def _distinct(shape: Array, reader: Reader, notation: Notation) -> Expr:
    """Items from a short list can be kept apart by remembering which were used."""
    assert shape.unique
    values: dict[Hashable, Expr] = {}
    for option in reader.shapes(shape.rest):
        if not isinstance(option, Constants) or shape.prefix or shape.contains:
            raise shape.unique.refusal("only items from one short 'enum' can be kept distinct")
        values |= {
            equality_key(v): sequence(notation.constant(v), WHITESPACE) for v in option.certain()
        }
    if len(values) > MAX_UNIQUE_VALUES:
        raise shape.unique.refusal(f"the items have more than {MAX_UNIQUE_VALUES} values")

    @functools.cache
    def after(used: frozenset[Hashable]) -> Expr:
        unused = [key for key in values if key not in used] if len(used) < shape.high else []
        items = any_of(sequence(values[key], after(used | {key})) for key in unused)
        return either(_close_if(len(used) >= shape.low), sequence(COMMA, items) if used else items)

    return sequence(_OPEN, after(frozenset()))


def _counting(shape: Array, value: Callable[[Term], Expr]) -> Expr:
    """A rule for each count of items and of matches, as far as the counts matter."""
    contains, *others = shape.contains
    if others:
        raise others[0].cause.refusal("an array can count only one kind of item")
    is_capped = contains.high < UNBOUNDED
    most_matches = contains.high if is_capped else contains.low
    last = max(len(shape.prefix), contains.start, shape.low, 1)
    last = shape.high if shape.high < UNBOUNDED else last
    if (last + 1) * (most_matches + 1) > MAX_COUNTING_STATES:
        raise contains.cause.refusal("the counts of items and of matches are too large together")
    states = [(index, found) for index in range(last + 1) for found in range(most_matches + 1)]
    rules = {state: Rule(may_inline=False) for state in states}
    for (index, found), rule in rules.items():
        term, next_index = shape.item(index), min(index + 1, last)
        counts = index >= contains.start
        moves = []
        if index < shape.high:
            missing = negated(contains.term, contains.cause) if counts and is_capped else ()
            moves.append((conjunction(term, missing), found))
            if counts and found < most_matches:
                moves.append((conjunction(term, contains.term), found + 1))
        items = any_of(sequence(value(t), WHITESPACE, rules[next_index, f]) for t, f in moves)
        may_close = index >= shape.low and found >= contains.low
        rule.define(either(_close_if(may_close), sequence(COMMA, items) if index else items))
    return sequence(_OPEN, rules[0, 0])
