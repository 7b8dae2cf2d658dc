"""Interned expressions and their derivatives; see csrc/lexer.h for the ideas."""

import array
from collections.abc import Iterator

from inferloom_grammar._expressions import UNBOUNDED, Op

MAX_LENGTH = 1 << 30
FIRST_RULE = 256
_LOAD_PASSES = 16  # loading gets the work of this many passes on top of the usual budget
_UNRESOLVED, _NO_MATCH = -1, -2
_NUMBER_BYTES = sum(1 << byte for byte in b"-.0123456789")


class Node:
    """`first` has a bit for each symbol that a match may start with: the bytes, then the rules."""

    __slots__ = ("derivatives", "first", "left", "length", "op", "right", "value")

    def __init__(self, op: int, left: "Node", right: "Node", value: tuple[int, ...]):
        self.op, self.left, self.right, self.value = op, left, right, value
        self.first = 0
        self.length = _NO_MATCH
        self.derivatives: dict[int, Node] = {}


NOTHING = Node(Op.NOTHING, None, None, ())  # type: ignore[arg-type]
EMPTY = Node(Op.EMPTY, NOTHING, NOTHING, ())
EMPTY.length = 0


def set_bits(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


class Lexer:
    def __init__(self, byte_classes: bytes, rule_count: int):
        self.byte_classes = byte_classes
        self._one_of_each_class = sum(1 << byte_classes.index(c) for c in set(byte_classes))
        self.bodies = [NOTHING] * rule_count
        self._rule_lengths = [_NO_MATCH] * rule_count
        self._nodes: dict[tuple[object, ...], Node] = {}
        self.work_left = 0
        self.entries = 0
        """Of all tables, as a measure of memory."""

    def spend(self, work: int = 1) -> None:
        self.work_left -= work
        if self.work_left < 0:
            raise OverflowError("work")

    def load(self, code: bytes, data: bytes) -> Node:
        """Run the instructions until no rule finds a shorter match. Returns the root."""
        words = array.array("i", code)
        instructions = list(zip(*[iter(words)] * 4, strict=True))
        self.work_left += _LOAD_PASSES * (2 * len(instructions) + len(data))
        while True:
            lengths = self._rule_lengths.copy()
            results: list[Node] = []
            self.spend(len(instructions))
            for instruction in instructions:
                results.append(self._run(instruction, results, data))
            if lengths == self._rule_lengths:
                return results[-1]

    def _run(self, instruction: tuple[int, ...], results: list[Node], data: bytes) -> Node:
        op, a, b, c = instruction
        match op:
            case Op.SEQUENCE:
                return self._sequence(results[a], results[b])
            case Op.EITHER:
                return self._either(results[a], results[b])
            case Op.ANY_ORDER:
                return self._any_order(results[a], results[b])
            case Op.AFTER:
                return self.derive(results[a], b)
            case Op.TEXT:
                node = EMPTY
                for byte in reversed(data[a : a + b]):
                    node = self._sequence(self._one_of(1 << byte), node)
                return node
            case Op.BYTES:
                return self._one_of(int.from_bytes(data[a : a + 32], "little"))
            case Op.REPEAT:
                return self._repeat(results[a], b, c)
            case Op.BOTH | Op.SIZED | Op.WITHOUT:
                return self._resolve(self._combine(op, results[a], results[b]))
            case Op.MULTIPLE:
                return self._multiple(a, 0)
            case Op.NON_ASCII:
                return results[a]
            case Op.DEFINE:
                self.bodies[a], self._rule_lengths[a] = results[b], results[b].length
            case Op.EXTERNAL:
                self._rule_lengths[a] = 1
            case Op.NOTHING | Op.EMPTY:
                return EMPTY if op == Op.EMPTY else NOTHING
        length = self._rule_lengths[a]
        if length == _NO_MATCH:
            return NOTHING
        return self._node(Op.CALL, NOTHING, NOTHING, (a, length), 1 << (FIRST_RULE + a), length)

    def _node(
        self, op: int, left: Node, right: Node, value: tuple[int, ...], first: int, length: int
    ) -> Node:
        key = (op, left, right, value)
        node = self._nodes.get(key)
        if node is None:
            self.spend()
            self.entries += 1
            node = self._nodes[key] = Node(op, left, right, value)
            node.first, node.length = first, min(length, MAX_LENGTH)
        return node

    def _one_of(self, bits: int) -> Node:
        return self._node(Op.BYTES, NOTHING, NOTHING, (bits,), bits, 1)

    def _sequence(self, left: Node, right: Node) -> Node:
        if left is NOTHING or right is NOTHING:
            return NOTHING
        if left is EMPTY or right is EMPTY:
            return right if left is EMPTY else left
        first = left.first if left.length else left.first | right.first
        return self._node(Op.SEQUENCE, left, right, (), first, left.length + right.length)

    def _either(self, left: Node, right: Node) -> Node:
        if left is NOTHING or right is NOTHING or left is right:
            return right if left is NOTHING else left
        length = min(left.length, right.length)
        return self._node(Op.EITHER, left, right, (), left.first | right.first, length)

    def _any_order(self, left: Node, right: Node) -> Node:
        if left is NOTHING or right is NOTHING:
            return NOTHING
        if left is EMPTY or right is EMPTY:
            return right if left is EMPTY else left
        first = left.first | right.first
        return self._node(Op.ANY_ORDER, left, right, (), first, left.length + right.length)

    def _repeat(self, body: Node, low: int, high: int) -> Node:
        if body is NOTHING:
            return NOTHING if low else EMPTY
        if body is EMPTY or high == 0:
            return EMPTY
        low = low if body.length else 0
        return self._node(Op.REPEAT, body, NOTHING, (low, high), body.first, low * body.length)

    def _multiple(self, divisor: int, remainder: int) -> Node:
        length = 0
        while -remainder * 10**length % divisor >= 10**length:
            length += 1
        value = (remainder, divisor)
        return self._node(Op.MULTIPLE, NOTHING, NOTHING, value, _NUMBER_BYTES, length)

    def _combine(self, op: int, left: Node, right: Node) -> Node:
        excludes = op == Op.WITHOUT
        if left is NOTHING or right is NOTHING:
            return left if excludes else NOTHING
        if left is right:
            return NOTHING if excludes else left
        first = left.first if excludes else left.first & right.first
        nullable = left.length == 0 and (right.length == 0) != excludes
        return self._node(op, left, right, (), first, 0 if nullable else _UNRESOLVED)

    def derive(self, node: Node, symbol: int) -> Node:
        if not node.first >> symbol & 1:
            return NOTHING
        if node.op == Op.BYTES or node.op == Op.CALL:
            return EMPTY
        key = self.byte_classes[symbol] if symbol < FIRST_RULE else symbol
        if key not in node.derivatives:
            self.entries += 1
            node.derivatives[key] = self._derive_uncached(node, symbol)
        return node.derivatives[key]

    def _derive_uncached(self, node: Node, symbol: int) -> Node:
        if node.op == Op.REPEAT:
            low, high = node.value
            rest = self._repeat(node.left, max(low - 1, 0), high - (high != UNBOUNDED))
            return self._sequence(self.derive(node.left, symbol), rest)
        if node.op == Op.ANY_ORDER:
            picks = (self._sequence(*pick) for pick in self._first_leaves(node, symbol))
            return self._join([pick for pick in picks if pick is not NOTHING])
        if node.op == Op.MULTIPLE:
            remainder, divisor = node.value
            digit = symbol - ord("0")
            return (
                node if digit < 0 else self._multiple(divisor, (10 * remainder + digit) % divisor)
            )
        if node.op != Op.SEQUENCE and node.op != Op.EITHER:
            return self._resolve(self._derive_combination(node, symbol))
        parts = []
        while node.first >> symbol & 1:
            self.spend()
            if node.op == Op.SEQUENCE:
                parts.append(self._sequence(self.derive(node.left, symbol), node.right))
                node = NOTHING if node.left.length else node.right
            elif node.op == Op.EITHER:
                parts.append(self.derive(node.left, symbol))
                node = node.right
            else:
                parts.append(self.derive(node, symbol))
                break
        return self._join([part for part in parts if part is not NOTHING])

    def _first_leaves(self, tree: Node, symbol: int) -> Iterator[tuple[Node, Node]]:
        """For each leaf that can come first, its derivative and the tree without it."""
        if tree.op != Op.ANY_ORDER:
            yield self.derive(tree, symbol), EMPTY
        elif tree.first >> symbol & 1:
            for derivative, rest in self._first_leaves(tree.left, symbol):
                yield derivative, self._any_order(rest, tree.right)
            for derivative, rest in self._first_leaves(tree.right, symbol):
                yield derivative, self._any_order(tree.left, rest)

    def _join(self, parts: list[Node]) -> Node:
        """Sort the alternatives and drop duplicates, which keeps the derivatives finite."""
        if len(parts) == 1:
            return parts[0]
        distinct = set()
        while parts:
            self.spend()
            part = parts.pop()
            if part.op == Op.EITHER:
                distinct.add(part.left)
                parts.append(part.right)
            else:
                distinct.add(part)
        joined = NOTHING
        for part in sorted(distinct, key=id):
            joined = self._either(part, joined)
        return joined

    def _derive_combination(self, node: Node, byte: int) -> Node:
        return self._combine(node.op, self.derive(node.left, byte), self.derive(node.right, byte))

    def _next_to_try(self, node: Node) -> Iterator[Node]:
        """The derivatives of a combination: first those that seem nearer to a match."""
        later = []
        for byte in set_bits(node.first & self._one_of_each_class):
            self.spend()
            after = self._derive_combination(node, byte)
            if after.length == 0 or _estimate(after) < _estimate(node):
                yield after
            else:
                later.append(after)
        yield from later

    def _resolve(self, start: Node) -> Node:
        """Return NOTHING if an intersection or difference has no match; see csrc/derivatives.c."""
        seen = {start}
        path = [(start, self._next_to_try(start))] if start.length == _UNRESOLVED else []
        while path:
            after = next((n for n in path[-1][1] if n.length != _NO_MATCH and n not in seen), None)
            if after is None:
                path.pop()
            elif after.length == _UNRESOLVED:
                seen.add(after)
                path.append((after, self._next_to_try(after)))
            else:
                for before, _ in reversed(path):
                    if before.length == _UNRESOLVED:
                        before.length = after.length + 1
                    after = before
                break
        if start.length == _UNRESOLVED:
            for node in seen:
                node.length = _NO_MATCH
        return NOTHING if start.length == _NO_MATCH else start


def _estimate(node: Node) -> int:
    if node.length != _UNRESOLVED:
        return node.length
    return node.left.length + (0 if node.op == Op.WITHOUT else node.right.length)
