"""Puts the parser behind the C module's interface, and walks the tokens with NumPy."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from inferloom_grammar._fallback.earley import Item, Parser
from inferloom_grammar._fallback.lexer import EMPTY, NOTHING, Lexer

_BYTES_PER_ENTRY = 300
_WORK_FACTOR = 5
"""Python gets this many times less work than C, so that it too reaches the limit quickly."""


class Trie:
    """Only the token list. `_walk` advances all tokens a byte at a time, grouped by state."""

    def __init__(self, text: bytes, starts: bytes, ids: bytes, size: int, /):
        self.text = np.frombuffer(text, np.uint8)
        self.starts = np.frombuffer(starts, np.int32)
        self.ids = np.frombuffer(ids, np.int32)
        self.size = size


class Automaton:
    def __init__(
        self,
        code: bytes,
        data: bytes,
        byte_classes: bytes,
        rule_count: int,
        longest_token: int,
        max_work: int,
        max_bytes: int,
        /,
    ):
        self._lock = threading.Lock()
        self._max_work, self._max_bytes = max_work // _WORK_FACTOR, max_bytes
        self._lexer = Lexer(byte_classes, rule_count)
        self._parser = parser = Parser(self._lexer)
        with self._call():
            root = self._lexer.load(code, data)
            _, _, self._start = (parser.state_of([Item(rest)]) for rest in (NOTHING, EMPTY, root))
            self._start_after_space = self._start and parser.add_state(parser.kernels[self._start])

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        with self._lock:
            if self.size() > self._max_bytes:
                raise OverflowError("memory")
            self._lexer.work_left = self._max_work
            try:
                yield
            except RecursionError:
                raise OverflowError("depth") from None

    def _scan(self, state: int, byte: int) -> int:
        if byte == ord(" ") and state == self._start_after_space:
            return self._start
        return self._parser.scan(state, byte)

    def start(self, skips_space: bool, /) -> int:
        return self._start_after_space if skips_space else self._start

    def step(self, state: int, text: bytes, /) -> int:
        with self._call():
            for byte in text:
                state = self._scan(state, byte)
        return state

    def resume(self, state: int, rules: bytes, other: int, /) -> int:
        with self._call():
            parser, items = self._parser, list(self._parser.kernels[other])
            for rule in memoryview(rules).cast("i"):
                items += parser.callers(parser.expanded(state).frame, rule)
            return parser.state_of(items)

    def is_complete(self, state: int, /) -> bool:
        with self._call():
            return self._parser.expanded(state).is_complete

    def relaxed(self, state: int, /) -> int:
        return state

    def distance(self, state: int, /) -> int:
        with self._call():
            return self._parser.distance(state)

    def next_bytes(self, state: int, /) -> bytes:
        with self._call():
            return bytes(byte for byte in range(256) if self._scan(state, byte))

    def mask(self, state: int, trie: Trie, /) -> bytearray:
        allowed = np.pad(self._walk(state, trie) != 0, (0, -trie.size % 32))
        words = np.packbits(allowed, bitorder="little").view("<u4")
        return bytearray(words.astype(np.uint32).tobytes())

    def successors(self, state: int, trie: Trie, /) -> bytearray:
        return bytearray(self._walk(state, trie).tobytes())

    def size(self) -> int:
        return self._lexer.entries * _BYTES_PER_ENTRY

    def _walk(self, state: int, trie: Trie) -> NDArray[np.int32]:
        successors = np.zeros(trie.size, np.int32)
        ids, at, ends = trie.ids, trie.starts[:-1], trie.starts[1:]
        states = np.array([state], np.int32)
        which = np.zeros(len(ids), np.intp)  # each token's state, as an index into `states`
        with self._call():
            while len(ids):
                moves = which * 256 + trie.text[at]
                tried = np.flatnonzero(np.bincount(moves))
                pairs = zip(states[tried >> 8].tolist(), (tried & 255).tolist(), strict=True)
                reached = np.array([self._scan(*pair) for pair in pairs], np.int32)
                outcomes = np.zeros(256 * len(states), np.intp)
                states, outcomes[tried] = np.unique(reached, return_inverse=True)
                which, at = outcomes[moves], at + 1
                ended = at == ends
                successors[ids[ended]] = states[which[ended]]
                going = np.flatnonzero(~ended & (states != 0)[which])
                ids, at, ends, which = ids[going], at[going], ends[going], which[going]
        return successors
