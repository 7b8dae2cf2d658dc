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

CONTROL_BYTE = b"\xff"
"""No UTF-8 has it, so only a grammar that names a control token takes a piece that starts so."""


def control_piece(token: int) -> bytes:
    return CONTROL_BYTE + b"%d;" % token


class TokenIndex:
    """Holds no reference to its tokenizer, so that it can be dropped along with it."""

    def __init__(self, tokenizer: Tokenizer):
        self.size = len(tokenizer)
        self.end_tokens = frozenset(tokenizer.end_tokens)
        self.adds_leading_space = tokenizer.adds_leading_space

        self.pieces = [tokenizer.token_bytes(token) for token in range(self.size)]
        """The bytes of each token. Empty for one that never matches as text."""
        for token in self.end_tokens | tokenizer.control_tokens:
            self.pieces[token] = b""
        texts = list(filter(None, self.pieces))
        self.has_byte_tokens = any(not piece.isascii() for piece in texts if len(piece) == 1)
        self.alphabet = _writable_characters(texts)
        self.pieces = [b"" if CONTROL_BYTE in piece else piece for piece in self.pieces]
        for token in tokenizer.control_tokens - self.end_tokens:
            self.pieces[token] = control_piece(token)

        self._ids = sorted(
            itertools.compress(range(self.size), self.pieces), key=self.pieces.__getitem__
        )
        self._sorted = [self.pieces[token] for token in self._ids]
        lengths = np.fromiter(map(len, self._sorted), np.int32)
        self.longest_token = max(map(len, texts), default=0)
        if self.longest_token > MAX_TOKEN_BYTES:
            raise GrammarError(f"Grammars cannot take tokens of over {MAX_TOKEN_BYTES:,} bytes.")
        joined = b"".join(self._sorted)
        starts = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
        ids = np.array(self._ids, np.int32)
        self.trie = _automaton.Trie(joined, starts.tobytes(), ids.tobytes(), self.size)
        self.end_mask = self.pack(np.isin(np.arange(self.size), list(self.end_tokens)))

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


def _writable_characters(pieces: list[bytes]) -> _ranges.Ranges:
    """If any token holds part of a character, assume that all beyond ASCII can be written."""
    joined = b"".join(pieces)
    try:
        b"\0".join(pieces).decode()
    except UnicodeDecodeError:
        in_ascii = _ranges.of_characters(chr(byte) for byte in range(128) if byte in joined)
        return _ranges.union(in_ascii + _ranges.BEYOND_ASCII)
    return _ranges.of_characters(set(joined.decode()))
