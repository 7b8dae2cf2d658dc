"""The expression for an object shape: its named members, and any others."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import attrs

from inferloom_grammar._automaton import Recognizer
from inferloom_grammar._expressions import (
    NOTHING,
    UNBOUNDED,
    Expr,
    after,
    any_of,
    any_order,
    both,
    either,
    optional,
    repeat,
    sequence,
    without,
)
from inferloom_grammar._schema.document import Keyword
from inferloom_grammar._schema.notation import Members, Quoting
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

KeyClass: TypeAlias = tuple[Expr, set[Pattern]]
"""Some keys, and the patterns that they match."""


@attrs.frozen
class ObjectWriter:
    value: Callable[[Term, str | None], Expr]
    """Also takes the member's key, or None for one that is not named."""

    reader: Reader
    layout: Members
    has_any_order: bool

    _splits: dict[tuple[Term, Quoting, tuple[Pattern, ...]], list[KeyClass]] = attrs.field(
        factory=dict, init=False
    )
    """Splitting keys is slow, and a schema's many alternatives mostly have the same patterns."""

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
        if self.has_any_order and (low, high) == (0, UNBOUNDED) and not shape.witnesses:
            return self._in_any_order(dict(zip(names, members, strict=True)), required, others[0])

        # Members are counted only as far as a bound needs it.
        top = min(len(names), low if high == UNBOUNDED else high)
        if top * len(names) > MAX_COUNTING_STATES:
            cause = shape.low_cause if high == UNBOUNDED else shape.high_cause
            assert cause
            raise cause.refusal("there are too many members to count")
        counts = range(top + 1)
        layout = self.layout
        closings = [
            layout.closing if count >= low and not shape.witnesses else NOTHING for count in counts
        ]
        onward = [_trailing_members(layout, *others, low - count, high, count) for count in counts]
        for name, member in zip(reversed(names), reversed(members), strict=True):
            rests = [
                either(a, sequence(layout.separator, b))
                for a, b in zip(closings, onward, strict=True)
            ]
            taken = [
                sequence(member, rests[min(count + 1, top)]) if count < high else NOTHING
                for count in counts
            ]
            if name in required:
                closings, onward = [NOTHING] * len(counts), taken
            else:
                onward = list(map(either, taken, onward))
        return sequence(layout.opening, either(closings[0], onward[0]))

    def _in_any_order(self, named: dict[str, Expr], required: set[str], other: Expr) -> Expr:
        """Every member gets the separator in front, and the first one's sign is then taken off."""
        layout = self.layout
        items = [sequence(layout.separator, member) for member in named.values()]
        items = [
            item if name in required else optional(item)
            for name, item in zip(named, items, strict=True)
        ]
        members = any_order([*items, repeat(sequence(layout.separator, other))])
        if layout.sign:
            members = (
                after(layout.sign, members) if required else optional(after(layout.sign, members))
            )
        return sequence(layout.opening, members, layout.closing)

    def _named_member(self, shape: Object, name: str) -> Expr:
        if shape.keys and self.reader.validator.satisfies(shape.keys, name) != Verdict.YES:
            return NOTHING
        return self.layout.member(self.layout.key(name), self.value(shape.member(name), name))

    def _other_members(self, shape: Object, names: list[str]) -> tuple[Expr, Expr | None]:
        """The expressions for any unnamed member, and for the one that satisfies the witnesses."""
        members, lasts = [], []
        classes = (
            (quoting.any_string if keys is quoting.any_content else quoting.around(keys), matched)
            for quoting in self.layout.keys
            for keys, matched in self._key_classes(shape, names, quoting)
        )
        for key, matched in classes:
            term = conjunction(*(rule.term for rule in shape.rules if _covers(rule, matched)))
            members.append(self.layout.member(key, self.value(term, None)))
            if shape.witnesses and all(_covers(witness, matched) for witness in shape.witnesses):
                term = conjunction(term, *(witness.term for witness in shape.witnesses))
                lasts.append(self.layout.member(key, self.value(term, None)))
        return any_of(members), any_of(lasts) if shape.witnesses else None

    def _key_classes(self, shape: Object, names: list[str], quoting: Quoting) -> list[KeyClass]:
        """Split the other keys by the patterns that they match."""
        if shape.is_closed():
            return []
        rules = shape.rules + shape.witnesses
        causes = {p: r.cause for r in rules for p in (r.pattern, *r.except_patterns) if p}
        question = (shape.keys, quoting, tuple(causes))
        if question not in self._splits:
            self._splits[question] = self._split_keys(shape.keys, quoting, causes)
        named = any_of(map(quoting.content, names))
        return [(without(keys, named), matched) for keys, matched in self._splits[question]]

    def _split_keys(
        self, term: Term, quoting: Quoting, causes: dict[Pattern, Keyword]
    ) -> list[KeyClass]:
        classes: list[KeyClass] = [(self._allowed_keys(term, quoting), set())]
        for pattern, cause in causes.items():
            strict, lenient = pattern.strict(quoting.character), pattern.lenient(quoting.character)
            split = []
            for keys, matched in classes:
                inside = (
                    strict
                    if keys is quoting.any_content and not quoting.allowed
                    else both(keys, strict)
                )
                split += [(inside, {*matched, pattern}), (without(keys, lenient), matched)]
            classes = split if len(split) <= 2 else [c for c in split if _matches_something(c[0])]
            if len(classes) > MAX_KEY_CLASSES:
                raise cause.refusal(f"patterns of keys overlap in over {MAX_KEY_CLASSES} ways")
        return classes

    def _allowed_keys(self, term: Term, quoting: Quoting) -> Expr:
        if not term:
            return quoting.any_content
        found = []
        for shape in self.reader.shapes(term):
            if isinstance(shape, String):
                found.append(string_content(shape, quoting))
            elif isinstance(shape, Constants):
                found += [
                    quoting.content(value) for value in shape.certain() if isinstance(value, str)
                ]
        return both(quoting.any_content, any_of(found))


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
    layout: Members, member: Expr, last: Expr | None, missing: int, high: int, before: int
) -> Expr:
    """One or more of the other members, and the closing brace.

    Their keys may repeat, so together they count as only one towards a lower bound.
    """
    if missing > 1 or before >= high:
        return NOTHING
    more = UNBOUNDED if high == UNBOUNDED else high - before - 1
    if last is None:
        return sequence(member, repeat(sequence(layout.separator, member), 0, more), layout.closing)
    return sequence(repeat(sequence(member, layout.separator), 0, more), last, layout.closing)
