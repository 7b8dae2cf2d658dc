"""Flattens expressions into the bytecode that an automaton is loaded from."""

import array
import functools
import re
from collections.abc import Sequence

import attrs

from inferloom_grammar import _utf8
from inferloom_grammar._expressions import Expr, Op
from inferloom_grammar._limits import MAX_INSTRUCTIONS, GrammarError, check_time
from inferloom_grammar._prefixes import factored_parts
from inferloom_grammar._ranges import ANY, Ranges, complement

# A deeper rule is not inlined, because each level of nesting adds a node to every new state.
_MAX_INLINED_DEPTH = 12
_NOT_REGULAR = 1 << 30
"""Stands as the depth of an expression that calls a rule, so that it is never inlined."""

_INSTRUCTIONS_BETWEEN_CHECKS = 64


@attrs.frozen(kw_only=True)
class TokenSet:
    """An external rule: the matcher ends it when one of these tokens comes."""

    rule: int
    ids: Ranges
    negated: bool


@attrs.frozen(kw_only=True)
class Bytecode:
    code: bytes
    """Four int32 to an instruction: its op and operands. The last one is the root."""

    data: bytes
    byte_classes: bytes
    rule_count: int
    token_sets: tuple[TokenSet, ...]


def assemble(root: Expr, alphabet: Ranges = ANY) -> Bytecode:
    """Characters outside `alphabet` are taken out of the language."""
    return _Assembler(alphabet).assemble(root)


@functools.lru_cache(maxsize=16)
def outside_of(alphabet: Ranges) -> re.Pattern[str]:
    """Finds a character that is not in the alphabet."""
    return re.compile(
        "[" + "".join(f"\\U{a:08x}-\\U{b:08x}" for a, b in complement(alphabet)) + "]"
    )


class _Assembler:
    def __init__(self, alphabet: Ranges):
        self.alphabet = alphabet
        self.find_missing_character = outside_of(alphabet).search
        self.code: list[int] = []
        self.depths: list[int] = []
        self.data = bytearray()
        self.results: dict[Expr, int] = {}
        self.rules: dict[Expr, int] = {}
        self.token_sets: list[TokenSet] = []
        self.byte_sets: set[int] = set()
        self.literal_bytes = set(b" ")  # a leading space may be skipped

    def assemble(self, root: Expr) -> Bytecode:
        last = self.visit(root)
        self.emit(Op.EITHER, last, last)  # the root must be last, and an inlined one may not be
        return Bytecode(
            code=array.array("i", self.code).tobytes(),
            data=bytes(self.data),
            byte_classes=self.byte_classes(),
            rule_count=len(self.rules),
            token_sets=tuple(self.token_sets),
        )

    def visit(self, root: Expr) -> int:
        """Write the parts before the whole, without recursion: rules may chain without limit."""
        results = self.results
        open_rules: set[Expr] = set()
        stack: list[tuple[Expr, Sequence[Expr]]] = [(root, ())]
        while stack:
            expr, written_parts = stack.pop()
            if written_parts:
                results[expr] = self.write(expr, [results[part] for part in written_parts])
            elif expr in results:
                continue
            elif not expr.parts:
                results[expr] = self.write_leaf(expr)
            elif expr in open_rules:
                results[expr] = self.emit(Op.CALL, self.rule_number(expr), depth=_NOT_REGULAR)
            else:
                if expr.op == Op.CALL:
                    open_rules.add(expr)
                parts = factored_parts(expr, self.encoded)
                stack.append((expr, parts))
                stack += [(part, ()) for part in parts if part not in results]
        return results[root]

    def emit(self, op: Op, a: int = 0, b: int = 0, c: int = 0, depth: int = 0) -> int:
        index = len(self.depths)
        if not index % _INSTRUCTIONS_BETWEEN_CHECKS:
            check_time()
        if index >= MAX_INSTRUCTIONS:
            raise GrammarError(f"The grammar has more than the limit of {index:,} parts.")
        self.code += (op, a, b, c)
        self.depths.append(depth)
        return index

    def rule_number(self, rule: Expr) -> int:
        return self.rules.setdefault(rule, len(self.rules))

    def write(self, expr: Expr, parts: list[int]) -> int:
        op, result, depths = expr.op, parts.pop(), self.depths
        if parts or op == Op.EITHER:
            for part in reversed(parts):
                result = self.emit(op, part, result, 0, max(depths[part] + 1, depths[result]))
            return result
        if op == Op.REPEAT:
            low, high = expr.value
            return self.emit(op, result, low, high, depths[result] + 1)
        if op == Op.AFTER:
            return self.emit(op, result, expr.value, 0, depths[result])
        if op == Op.NON_ASCII:
            return self.emit(op, result)
        may_inline = expr.value
        if may_inline and depths[result] <= _MAX_INLINED_DEPTH:
            return result  # a regular rule becomes part of the lexer
        return self.emit(Op.DEFINE, self.rule_number(expr), result, depth=_NOT_REGULAR)

    def write_leaf(self, expr: Expr) -> int:
        op, offset = expr.op, len(self.data)
        if op == Op.TEXT:
            if (encoded := self.encoded(expr.value)) is None:
                return self.emit(Op.NOTHING)
            self.data += encoded
            self.literal_bytes.update(encoded)
            return self.emit(op, offset, len(encoded))
        if op == Op.CHARACTERS:
            return self.visit(_utf8.encoded(expr.value, self.alphabet))
        if op == Op.BYTES:
            self.data += expr.value.to_bytes(32, "little")
            self.byte_sets.add(expr.value)
            return self.emit(op, offset)
        if op == Op.MULTIPLE:
            self.literal_bytes.update(b"-.0123456789")
            return self.emit(op, expr.value)
        if op == Op.EXTERNAL:
            rule, (ids, negated) = self.rule_number(expr), expr.value
            self.token_sets.append(TokenSet(rule=rule, ids=ids, negated=negated))
            return self.emit(op, rule, depth=_NOT_REGULAR)
        return self.emit(op)

    def encoded(self, literal: str | bytes) -> bytes | None:
        """None if a character of it is outside the alphabet."""
        if isinstance(literal, bytes):
            return literal
        return None if self.find_missing_character(literal) else literal.encode()

    def byte_classes(self) -> bytes:
        """Equivalence classes: bytes share a number only if no instruction tells them apart."""
        groups = [(1 << 256) - 1 - sum(1 << byte for byte in self.literal_bytes)]
        for bits in self.byte_sets:
            groups = [part for group in groups for part in (group & bits, group & ~bits) if part]
        classes = bytearray(256)
        for number, group in enumerate(groups):
            while group:
                byte = group.bit_length() - 1
                classes[byte] = number
                group ^= 1 << byte
        for number, byte in enumerate(sorted(self.literal_bytes), len(groups)):
            classes[byte] = number
        return bytes(classes)
