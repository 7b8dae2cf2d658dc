"""An Earley parser whose sets are interned; see csrc/earley.h for the ideas."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import attrs

from inferloom_grammar._fallback.lexer import (
    EMPTY,
    FIRST_RULE,
    MAX_LENGTH,
    NOTHING,
    Lexer,
    Node,
    set_bits,
)

OUTSIDE, HERE = -1, -2


class Item(NamedTuple):
    rest: Node
    rule: int = OUTSIDE
    origin: int = OUTSIDE

    def placed(self, frame: int) -> "Item":
        return Item(self.rest, self.rule, frame) if self.origin == HERE else self


Waiter: TypeAlias = tuple[int, Item]
"""A rule, and the item that goes on once it ends."""


@attrs.define
class Expansion:
    items: list[Item]
    frame: int
    is_complete: bool
    moves: dict[int, int] = attrs.field(factory=dict)
    """The next state for each byte class that has been tried."""


class Parser:
    def __init__(self, lexer: Lexer):
        self.lexer = lexer
        self.kernels: list[frozenset[Item]] = []
        self._states: dict[frozenset[Item], int] = {}
        self._expansions: dict[int, Expansion] = {}
        self._frame_numbers: dict[frozenset[Waiter], int] = {}
        self._frames: list[dict[int, list[Item]]] = []
        self._exit_lengths: list[dict[int, int]] = []

    def state_of(self, items: Iterable[Item]) -> int:
        kernel = frozenset(item for item in items if item.rest is not NOTHING)
        if kernel not in self._states:
            self._states[kernel] = self.add_state(kernel)
        return self._states[kernel]

    def add_state(self, kernel: frozenset[Item]) -> int:
        self.lexer.entries += len(kernel)
        self.kernels.append(kernel)
        return len(self.kernels) - 1

    def scan(self, state: int, byte: int) -> int:
        expansion, lexer = self.expanded(state), self.lexer
        byte_class = lexer.byte_classes[byte]
        if byte_class not in expansion.moves:
            lexer.spend(len(expansion.items))
            expansion.moves[byte_class] = self.state_of(
                Item(lexer.derive(rest, byte), rule, origin)
                for rest, rule, origin in expansion.items
                if rest.first >> byte & 1
            )
        return expansion.moves[byte_class]

    def callers(self, frame: int, rule: int) -> list[Item]:
        found = self._frames[frame].get(rule, [])
        self.lexer.spend(len(found))
        return found

    def expanded(self, state: int) -> Expansion:
        if state not in self._expansions:
            self._expansions[state] = self._expand(self.kernels[state])
        return self._expansions[state]

    def _expand(self, kernel: frozenset[Item]) -> Expansion:
        lexer, agenda, items = self.lexer, list(kernel), set()
        waiters: list[Waiter] = []
        is_complete = False
        while agenda:
            item = agenda.pop()
            if item in items:
                continue
            items.add(item)
            for rule in set_bits(item.rest.first >> FIRST_RULE):
                lexer.spend()
                rest = lexer.derive(item.rest, FIRST_RULE + rule)
                waiters.append((rule, Item(rest, item.rule, item.origin)))
                agenda.append(Item(lexer.bodies[rule], rule, HERE))
            if item.rest.length == 0 and item.origin == OUTSIDE:
                is_complete = True
            elif item.rest.length == 0 and item.origin != HERE:
                agenda += self.callers(item.origin, item.rule)
        frame = self._frame_of(waiters)
        lexer.entries += len(items)
        return Expansion([item.placed(frame) for item in items], frame, is_complete)

    def _frame_of(self, waiters: list[Waiter]) -> int:
        """A waiter with nothing left to match is replaced by its callers (Leo's optimization)."""
        seen, kept = set(), set()
        while waiters:
            rule, then = waiter = waiters.pop()
            if waiter in seen:
                continue
            seen.add(waiter)
            if then.rest is EMPTY and then.origin >= 0:
                waiters += [(rule, caller) for caller in self.callers(then.origin, then.rule)]
            else:
                kept.add(waiter)
        frame = self._frame_numbers.setdefault(frozenset(kept), len(self._frames))
        if frame == len(self._frames):
            self.lexer.entries += len(kept)
            self._frames.append({})
            for rule, then in kept:
                self._frames[frame].setdefault(rule, []).append(then.placed(frame))
        return frame

    def distance(self, state: int) -> int:
        while len(self._exit_lengths) < len(self._frames):
            self._measure(self._frames[len(self._exit_lengths)])
        return min(map(self._length_to_end, self.kernels[state]), default=MAX_LENGTH)

    def _length_to_end(self, item: Item) -> int:
        outer = 0 if item.origin == OUTSIDE else self._exit_lengths[item.origin][item.rule]
        return min(item.rest.length + outer, MAX_LENGTH)

    def _measure(self, frame: dict[int, list[Item]]) -> None:
        lengths, before = dict.fromkeys(frame, MAX_LENGTH), None
        self._exit_lengths.append(lengths)
        while lengths != before:
            before = lengths.copy()
            for rule, callers in frame.items():
                lengths[rule] = min(map(self._length_to_end, callers))
