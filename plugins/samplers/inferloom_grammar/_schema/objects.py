"""The expression for an object shape: the named members in their order, and then any others."""

from collections.abc import Callable, Iterator

import attrs

from inferloom_grammar._automaton import Recognizer
from inferloom_grammar._expressions import (
    NOTHING,
    UNBOUNDED,
    Expr,
    any_of,
    both,
    either,
    repeat,
    sequence,
    text,
    without,
)
from inferloom_grammar._schema.json_text import (
    ANY_CONTENT,
    ANY_STRING,
    COLON,
    COMMA,
    QUOTE,
    WHITESPACE,
    content,
    quoted,
)
from inferloom_grammar._schema.patterns import Pattern, Verdict
from inferloom_grammar._schema.reader import MAX_ALTERNATIVES, Reader
from inferloom_grammar._schema.shapes import (
    Constants,
    KeyRule,
    Object,
    String,
    Term,
    conjunction,
)
from inferloom_grammar._schema.strings import string_content

MAX_KEY_CLASSES = 64
MAX_COUNTING_STATES = 20_000

_OPEN, _CLOSE = sequence(text("{"), WHITESPACE), text("}")


@attrs.frozen
class ObjectWriter:
    value: Callable[[Term], Expr]
    reader: Reader

    def write(self, shape: Object) -> Expr:
        return any_of(map(self._members, self._with_witnesses_placed(shape)))

    def _with_witnesses_placed(self, shape: Object) -> list[Object]:
        """One shape for each choice of the members that satisfy the witness rules.

        Such a member is either named or, if the rule stays in the shape, the last unnamed one.
        """
        found = [attrs.evolve(shape, witnesses=(), declared=tuple(shape.names()))]
        for witness in shape.witnesses:
            placed = (new for old in found for new in _placements(old, witness))
            found = [new for new in placed if not self.reader.validator.is_empty(new)]
            if len(found) > MAX_ALTERNATIVES:
                raise witness.cause.refusal(
                    f"it comes to more than {MAX_ALTERNATIVES} alternatives"
                )
        return found

    def _members(self, shape: Object) -> Expr:
        names, required = shape.names(), set(shape.required)
        others = self._other_members(shape, names)
        members = [self._named_member(shape, name) for name in names]
        low = shape.low if shape.low > len(required) else 0
        high = UNBOUNDED if others[0] is NOTHING and shape.high >= len(names) else shape.high
        if others[0] is not NOTHING and low > len(members) - members.count(NOTHING) + 1:
            assert shape.low_cause
            raise shape.low_cause.refusal("keys that are not declared could repeat")

        # Members are counted only as far as a bound needs it.
        top = min(len(names), low if high == UNBOUNDED else high)
        if top * len(names) > MAX_COUNTING_STATES:
            cause = shape.low_cause if high == UNBOUNDED else shape.high_cause
            assert cause
            raise cause.refusal("there are too many members to count")
        counts = range(top + 1)
        closings = [_CLOSE if count >= low and not shape.witnesses else NOTHING for count in counts]
        onward = [_trailing_members(*others, low - count, high, count) for count in counts]
        for name, member in zip(reversed(names), reversed(members), strict=True):
            after = [either(a, sequence(COMMA, b)) for a, b in zip(closings, onward, strict=True)]
            taken = [
                sequence(member, after[min(count + 1, top)]) if count < high else NOTHING
                for count in counts
            ]
            if name in required:
                closings, onward = [NOTHING] * len(counts), taken
            else:
                onward = list(map(either, taken, onward))
        return sequence(_OPEN, either(closings[0], onward[0]))

    def _named_member(self, shape: Object, name: str) -> Expr:
        if shape.keys and self.reader.validator.satisfies(shape.keys, name) != Verdict.YES:
            return NOTHING
        return sequence(quoted(name), COLON, self.value(shape.member(name)), WHITESPACE)

    def _other_members(self, shape: Object, names: list[str]) -> tuple[Expr, Expr | None]:
        """The expressions for any unnamed member, and for the one that satisfies the witnesses."""
        members, lasts = [], []
        for keys, matched in self._key_classes(shape, names):
            key = ANY_STRING if keys is ANY_CONTENT else sequence(QUOTE, keys, QUOTE)
            term = conjunction(*(rule.term for rule in shape.rules if _covers(rule, matched)))
            members.append(sequence(key, COLON, self.value(term), WHITESPACE))
            if shape.witnesses and all(_covers(witness, matched) for witness in shape.witnesses):
                term = conjunction(term, *(witness.term for witness in shape.witnesses))
                lasts.append(sequence(key, COLON, self.value(term), WHITESPACE))
        return any_of(members), any_of(lasts) if shape.witnesses else None

    def _key_classes(self, shape: Object, names: list[str]) -> list[tuple[Expr, set[Pattern]]]:
        """Split the other keys by the patterns that they match."""
        if shape.is_closed():
            return []
        rules = shape.rules + shape.witnesses
        causes = {p: r.cause for r in rules for p in (r.pattern, *r.except_patterns) if p}
        classes: list[tuple[Expr, set[Pattern]]] = [(self._allowed_keys(shape.keys), set())]
        for pattern, cause in causes.items():
            split = []
            for keys, matched in classes:
                inside = pattern.strict if keys is ANY_CONTENT else both(keys, pattern.strict)
                split += [(inside, {*matched, pattern}), (without(keys, pattern.lenient), matched)]
            classes = split if len(split) <= 2 else [c for c in split if _matches_something(c[0])]
            if len(classes) > MAX_KEY_CLASSES:
                raise cause.refusal(f"patterns of keys overlap in over {MAX_KEY_CLASSES} ways")
        named = any_of(map(content, names))
        return [(without(keys, named), matched) for keys, matched in classes]

    def _allowed_keys(self, term: Term) -> Expr:
        if not term:
            return ANY_CONTENT
        found = []
        for shape in self.reader.shapes(term):
            if isinstance(shape, String):
                found.append(string_content(shape))
            elif isinstance(shape, Constants):
                found += [content(value) for value in shape.certain() if isinstance(value, str)]
        return both(ANY_CONTENT, any_of(found))


def _matches_something(expr: Expr) -> bool:
    return not Recognizer(expr).matches_nothing()


def _covers(rule: KeyRule, matched: set[Pattern]) -> bool:
    return (not rule.pattern or rule.pattern in matched) and matched.isdisjoint(
        rule.except_patterns
    )


def _placements(shape: Object, witness: KeyRule) -> Iterator[Object]:
    """The ways for one member to be the witness; just one, if a required member already is."""
    covered = [name for name in shape.declared if witness.covers(name) == Verdict.YES]
    if not witness.term and not set(covered).isdisjoint(shape.required):
        yield shape
        return
    for name in covered:
        term = conjunction(shape.members.get(name, ()), witness.term)
        required = tuple(dict.fromkeys([*shape.required, name]))
        yield attrs.evolve(shape, members={**shape.members, name: term}, required=required)
    yield attrs.evolve(shape, witnesses=(*shape.witnesses, witness))


def _trailing_members(
    member: Expr, last: Expr | None, missing: int, high: int, before: int
) -> Expr:
    """One or more of the other members, and the closing brace.

    Their keys may repeat, so together they count as only one towards a lower bound.
    """
    if missing > 1 or before >= high:
        return NOTHING
    more = UNBOUNDED if high == UNBOUNDED else high - before - 1
    if last is None:
        return sequence(member, repeat(sequence(COMMA, member), 0, more), _CLOSE)
    return sequence(repeat(sequence(member, COMMA), 0, more), last, _CLOSE)
