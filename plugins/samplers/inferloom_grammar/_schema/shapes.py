"""Sets of JSON values of one type. A schema is a union of such shapes.

A shape refers to its items and members by terms: conjunctions of subschemas, whose own shapes are
worked out only when needed. That is what lets a schema be recursive.
"""

from collections.abc import Hashable, Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import attrs

from inferloom_grammar._expressions import UNBOUNDED
from inferloom_grammar._schema.document import Keyword, SchemaNode
from inferloom_grammar._schema.patterns import Pattern, Verdict


class Not(NamedTuple):
    term: "Term"
    cause: Keyword


Term: TypeAlias = tuple[SchemaNode | Not, ...]
"""The values that satisfy all of these."""

ANYTHING: Term = ()
NO_VALUE: Term = (SchemaNode(False, None, ()),)


def conjunction(*terms: Term) -> Term:
    conjuncts = tuple(dict.fromkeys(conjunct for term in terms for conjunct in term))
    return NO_VALUE if NO_VALUE[0] in conjuncts else conjuncts


def negated(term: Term, cause: Keyword) -> Term:
    if term in (ANYTHING, NO_VALUE):
        return NO_VALUE if term == ANYTHING else ANYTHING
    if len(term) == 1 and isinstance(term[0], Not):
        return term[0].term
    return (Not(term, cause),)


def exact(number: int | float) -> Fraction:
    """The number as it is written: 0.1 is a tenth."""
    return Fraction(number if isinstance(number, int) else repr(number))


def equality_key(value: Any) -> Hashable:
    """Equal exactly where JSON Schema calls values equal: 1 is 1.0, and is not true."""
    if isinstance(value, list):
        return list, tuple(map(equality_key, value))
    if isinstance(value, dict):
        return dict, frozenset((key, equality_key(item)) for key, item in value.items())
    return (bool, value) if isinstance(value, bool) else value


class Constant(NamedTuple):
    value: Any
    verdict: Verdict = Verdict.YES


@attrs.frozen(eq=False)
class Constants:
    """Values of any type, by `equality_key`. Null and the booleans occur only here."""

    values: Mapping[Hashable, Constant]

    @staticmethod
    def of(values: Iterable[Any]) -> "Constants":
        return Constants({equality_key(value): Constant(value) for value in values})

    def certain(self) -> list[Any]:
        """Those that every validator takes, which alone are generated."""
        return [value for value, verdict in self.values.values() if verdict == Verdict.YES]


class Bound(NamedTuple):
    value: Fraction
    exclusive: bool = False

    def other_side(self) -> "Bound":
        return Bound(self.value, not self.exclusive)


@attrs.frozen(eq=False, kw_only=True)
class Number:
    low: Bound | None = None
    high: Bound | None = None

    integer: bool | None = None
    """False where it must have a fraction."""

    multiples: tuple[tuple[Fraction, Keyword], ...] = ()
    non_multiples: tuple[tuple[Fraction, Keyword], ...] = ()


@attrs.frozen(eq=False, kw_only=True)
class Counted:
    """Bounds on the count of characters, items or members."""

    low: int = 0
    high: int = UNBOUNDED


@attrs.frozen(eq=False, kw_only=True)
class String(Counted):
    patterns: tuple[Pattern, ...] = ()
    non_patterns: tuple[Pattern, ...] = ()
    excluded: frozenset[str] = frozenset()


@attrs.frozen(kw_only=True)
class Contains:
    """Between `low` and `high` of the items from `start` on satisfy the term."""

    term: Term
    cause: Keyword
    start: int = 0
    low: int = 1
    high: int = UNBOUNDED


@attrs.frozen(eq=False, kw_only=True)
class Array(Counted):
    prefix: tuple[Term, ...] = ()
    rest: Term = ANYTHING
    contains: tuple[Contains, ...] = ()
    unique: Keyword | None = None

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.rest


@attrs.frozen(kw_only=True)
class KeyRule:
    """A term for the members whose keys match `pattern`, if any, and none of the exceptions."""

    term: Term
    cause: Keyword
    pattern: Pattern | None = None
    except_names: frozenset[str] = frozenset()
    except_patterns: tuple[Pattern, ...] = ()

    def covers(self, key: str) -> Verdict:
        if key in self.except_names:
            return Verdict.NO
        verdicts = [pattern.matches(key).negated() for pattern in self.except_patterns]
        return min([self.pattern.matches(key) if self.pattern else Verdict.YES, *verdicts])


@attrs.frozen(eq=False, kw_only=True)
class Object(Counted):
    declared: tuple[str, ...] = ()
    """The keys of `properties`, which give the order."""

    members: Mapping[str, Term] = {}
    required: tuple[str, ...] = ()

    rules: tuple[KeyRule, ...] = ()
    """Each holds for every member that it covers."""

    witnesses: tuple[KeyRule, ...] = ()
    """Each holds for at least one member that it covers."""

    keys: Term = ANYTHING

    low_cause: Keyword | None = None
    high_cause: Keyword | None = None

    def names(self) -> list[str]:
        """The keys that the schema names, in the order that they are written."""
        exceptions = (name for rule in self.rules + self.witnesses for name in rule.except_names)
        return list(
            dict.fromkeys([*self.declared, *self.required, *self.members, *sorted(exceptions)])
        )

    def is_closed(self) -> bool:
        """Whether it certainly allows no key but those of `names`."""
        return any(
            rule.term == NO_VALUE and not rule.pattern and not rule.except_patterns
            for rule in self.rules
        )

    def member(self, key: str) -> Term:
        covering = [rule.term for rule in self.rules if rule.covers(key)]
        return conjunction(self.members.get(key, ANYTHING), *covering)


Shape: TypeAlias = Constants | Number | String | Array | Object

EVERY_VALUE: list[Shape] = [
    Constants.of([True, False, None]),
    Number(),
    String(),
    Array(),
    Object(),
]
