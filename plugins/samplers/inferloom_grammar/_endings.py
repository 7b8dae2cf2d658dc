"""For `finish_json`: how many tokens it takes to complete the text from a given state."""

import itertools

import numpy as np
from numpy.typing import NDArray

from inferloom_grammar._automaton import DEAD, Automaton, path_to_end
from inferloom_grammar._expressions import UNBOUNDED
from inferloom_grammar._token_index import TokenIndex

_MAX_TOKENIZED_BYTES = 1024
_MAX_CACHED_ENDINGS = 16_384


class Endings:
    """A state's ending is a short text that completes the match. Its tokens are counted here.

    A count is an upper bound, and taking the ending's first token lowers it by one. So if the
    ending fits in the tokens that are left, some next token always keeps it fitting.
    """

    def __init__(self, automaton: Automaton, token_index: TokenIndex):
        self._automaton = automaton
        self._token_index = token_index
        self._endings: dict[int, bytes] = {}
        self._counts: dict[bytes, int] = {}
        self._most_needed_next: dict[int, int] = {}

    def fits(self, state: int, tokens: int) -> bool:
        return self._needed_byte_by_byte(state) <= tokens or self.tokens_needed(state) <= tokens

    def tokens_needed(self, state: int) -> int:
        if self._automaton.distance(state) > _MAX_TOKENIZED_BYTES:
            return self._needed_byte_by_byte(state)
        return self._count_tokens(self._ending(state))

    def tokens_over_budget(self, state: int, tokens: int) -> NDArray[np.bool_] | None:
        """Flag the next tokens after which the ending needs over `tokens`. None if none does."""
        if self._most_needed_next.get(state, UNBOUNDED) <= tokens:
            return None
        after = np.frombuffer(self._automaton.successors(state, self._token_index.trie), np.int32)
        flags = np.zeros(after.max() + 1, bool)
        flags[after] = True
        flags[DEAD] = False
        reached = np.flatnonzero(flags).tolist()
        self._most_needed_next[state] = max(map(self._needed_byte_by_byte, reached), default=0)
        flags[reached] = [not self.fits(each, tokens) for each in reached]
        return flags[after] if flags.any() else None

    def _needed_byte_by_byte(self, state: int) -> int:
        return self._automaton.distance(state) if self._token_index.has_byte_tokens else UNBOUNDED

    def _ending(self, state: int) -> bytes:
        if len(self._endings) > _MAX_CACHED_ENDINGS:
            self._endings, self._counts = {}, {}
        endings, path = self._endings, []
        for byte, after in path_to_end(self._automaton, state):
            if state in endings:
                break
            path.append((state, byte))
            state = after
        text = endings.get(state, b"")
        for state, byte in reversed(path):
            text = endings[state] = byte + text
        return text

    def _count_tokens(self, text: bytes) -> int:
        """Tokenize greedily, by longest match."""
        counts, suffixes = self._counts, []
        while text and text not in counts:
            suffixes.append(text)
            length = self._token_index.longest_prefix(text)
            if not length:
                return UNBOUNDED
            text = text[length:]
        known = counts.get(text, 0)
        counts.update(zip(reversed(suffixes), itertools.count(known + 1), strict=False))
        return known + len(suffixes)
