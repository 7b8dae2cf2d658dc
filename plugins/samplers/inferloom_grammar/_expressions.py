"""The one form that GBNF, regexes and schemas are turned into: expressions and rules."""

import enum
from collections.abc import Iterable, Sequence
from typing import Any

from inferloom_grammar._limits import check_time
from inferloom_grammar._ranges import Ranges

UNBOUNDED = 2**31 - 1


class Op(enum.IntEnum):
    """All but CHARACTERS are also bytecode instructions, which csrc/lexer.h explains."""

    NOTHING = 0
    EMPTY = enum.auto()
    BYTES = enum.auto()
    SEQUENCE = enum.auto()
    EITHER = enum.auto()
    REPEAT = enum.auto()
    CALL = enum.auto()
    BOTH = enum.auto()
    SIZED = enum.auto()
    WITHOUT = enum.auto()
    MULTIPLE = enum.auto()
    ANY_ORDER = enum.auto()
    TEXT = enum.auto()
    NON_ASCII = enum.auto()
    AFTER = enum.auto()
    DEFINE = enum.auto()
    EXTERNAL = enum.auto()
    CHARACTERS = enum.auto()


class Expr:
    """Compared by identity: an expression that is used twice is compiled once."""

    __slots__ = ("nullable", "op", "parts", "value")

    def __init__(
        self, op: Op, parts: tuple["Expr", ...] = (), value: Any = None, nullable: bool = False
    ):
        self.op = op
        self.parts = parts
        self.value = value
        self.nullable = nullable
        """Whether it matches the empty text without the help of a rule."""


NOTHING = Expr(Op.NOTHING)
EMPTY = Expr(Op.EMPTY, nullable=True)


class Rule(Expr):
    """A call of a body that is given later, and that may call this rule again."""

    __slots__ = ()

    def __init__(self, *, may_inline: bool):
        super().__init__(Op.CALL, (NOTHING,), may_inline)

    def define(self, body: Expr) -> None:
        self.parts = (body,)


def text(literal: str | bytes) -> Expr:
    """Bytes are a piece of a literal that the assembler has checked and encoded already."""
    check_time()
    return Expr(Op.TEXT, value=literal) if literal else EMPTY


def characters(ranges: Ranges) -> Expr:
    return Expr(Op.CHARACTERS, value=ranges) if ranges else NOTHING


def byte_range(low: int, high: int) -> Expr:
    return Expr(Op.BYTES, value=(2 << high) - (1 << low))


def tokens(ids: Ranges, *, negated: bool) -> Expr:
    """One whole token, by its id."""
    return Expr(Op.EXTERNAL, value=(ids, negated))


def sequence(*parts: Expr) -> Expr:
    check_time()
    if len(parts) == 1:
        return parts[0]
    if NOTHING in parts:
        return NOTHING
    if EMPTY in parts:
        parts = tuple(part for part in parts if part is not EMPTY)
    if len(parts) < 2:
        return parts[0] if parts else EMPTY
    return Expr(Op.SEQUENCE, parts, None, parts[0].nullable and all(p.nullable for p in parts))


def either(*parts: Expr) -> Expr:
    """Put a deeply nested part last: the automaton loops over that one and recurses on others."""
    if NOTHING in parts:
        parts = tuple(part for part in parts if part is not NOTHING)
    if len(parts) < 2:
        return parts[0] if parts else NOTHING
    return Expr(Op.EITHER, parts, None, any(part.nullable for part in parts))


def any_of(parts: Iterable[Expr]) -> Expr:
    return either(*parts)


def repeat(body: Expr, low: int = 0, high: int = UNBOUNDED) -> Expr:
    high = min(high, UNBOUNDED)
    if low > high or low == UNBOUNDED:
        return NOTHING
    if high == 0 or body is NOTHING:
        return NOTHING if low else EMPTY
    if low == high == 1:
        return body
    return Expr(Op.REPEAT, (body,), (low, high), low == 0 or body.nullable)


def optional(body: Expr) -> Expr:
    return either(EMPTY, body)


def any_order(parts: Sequence[Expr]) -> Expr:
    """Each part once. The tree is balanced, since taking a part out rebuilds the path to it."""
    if len(parts) < 2:
        return parts[0] if parts else EMPTY
    halves = any_order(parts[: len(parts) // 2]), any_order(parts[len(parts) // 2 :])
    return Expr(Op.ANY_ORDER, halves, None, all(half.nullable for half in halves))


def after(sign: str, whole: Expr) -> Expr:
    """The rest of those matches that start with an ASCII sign. That rest is never empty."""
    return whole if whole is NOTHING else Expr(Op.AFTER, (whole,), ord(sign))


# The parts of an intersection or a difference must not call rules.


def both(a: Expr, b: Expr) -> Expr:
    return Expr(Op.BOTH, (a, b), None, a.nullable and b.nullable)


def without(a: Expr, b: Expr) -> Expr:
    if a is NOTHING or b is NOTHING:
        return a
    return Expr(Op.WITHOUT, (a, b), None, a.nullable and not b.nullable)


def sized(body: Expr, character: Expr, low: int, high: int) -> Expr:
    """The matches of `body` that have `low` to `high` characters, each a match of `character`."""
    size = repeat(character, low, high)
    op = Op.SIZED if size.op == Op.REPEAT else Op.BOTH
    return Expr(op, (body, size), None, body.nullable and low == 0)


def multiple(divisor: int) -> Expr:
    """Digits that make a multiple when read as one whole number, signs and points aside."""
    return Expr(Op.MULTIPLE, value=divisor, nullable=True)
