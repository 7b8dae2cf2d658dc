"""A tokenizer's vocabulary, arranged for grammars: each token's bytes, sorted and as a trie."""

import bisect
import itertools
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from inferloom.tokenizer import Tokenizer
from inferloom_grammar import _automaton, _ranges
from inferloom_grammar._limits import GrammarError

Mask: TypeAlias = NDArray[np.uint32]

MAX_TOKEN_BYTES = 65535


class TokenIndex:
    """Holds no reference to its tokenizer, so that it can be dropped along with it."""

    def __init__(self, tokenizer: Tokenizer):
        self.size = len(tokenizer)
        self.end_tokens = frozenset(tokenizer.end_tokens)
        self.adds_leading_space = tokenizer.adds_leading_space

        self.pieces = [tokenizer.token_bytes(token) for token in range(self.size)]
        """The bytes of each token. Empty for end and control tokens, which never match as text."""
        for token in self.end_tokens | tokenizer.control_tokens:
            self.pieces[token] = b""

        self._ids = sorted(
            itertools.compress(range(self.size), self.pieces), key=self.pieces.__getitem__
        )
        self._sorted = [self.pieces[token] for token in self._ids]
        lengths = np.fromiter(map(len, self._sorted), np.int32)
        self.longest_token = int(lengths.max(initial=0))
        if self.longest_token > MAX_TOKEN_BYTES:
            raise GrammarError(f"Grammars cannot take tokens of over {MAX_TOKEN_BYTES:,} bytes.")
        joined = b"".join(self._sorted)
        starts = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
        ids = np.array(self._ids, np.int32)
        self.trie = _automaton.Trie(joined, starts.tobytes(), ids.tobytes(), self.size)

        self.has_byte_tokens = any(not piece.isascii() for piece in self._sorted if len(piece) == 1)
        self.alphabet = self._writable_characters(joined)
        self.end_mask = self.pack(np.isin(np.arange(self.size), list(self.end_tokens)))

    def _writable_characters(self, joined: bytes) -> _ranges.Ranges:
        """If any token holds part of a character, assume that all beyond ASCII can be written."""
        try:
            b"\0".join(self._sorted).decode()
        except UnicodeDecodeError:
            in_ascii = _ranges.of_characters(chr(byte) for byte in range(128) if byte in joined)
            return _ranges.union(in_ascii + _ranges.BEYOND_ASCII)
        return _ranges.of_characters(set(joined.decode()))

    def pack(self, allowed: NDArray[np.bool_]) -> Mask:
        padded = np.concatenate([allowed, np.zeros(-self.size % 32, bool)])
        return np.packbits(padded, bitorder="little").view("<u4").astype(np.uint32, copy=False)

    def longest_prefix(self, text: bytes) -> int:
        """The length of the longest token that `text` starts with, or 0."""
        while index := bisect.bisect_right(self._sorted, text):
            nearest = self._sorted[index - 1]
            if text.startswith(nearest):
                return len(nearest)
            text = text[: min(len(text), len(nearest)) - 1]
        return 0

    def extensions(self, text: bytes) -> Iterator[bytes]:
        """What each longer token that starts with `text` adds to it."""
        for index in range(bisect.bisect_right(self._sorted, text), len(self._sorted)):
            if not self._sorted[index].startswith(text):
                break
            yield self._sorted[index][len(text) :]
