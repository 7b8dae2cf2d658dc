"""How many tokens it takes to end a sentence, which is what `finish_json` goes by."""

import itertools

import numpy as np
from numpy.typing import NDArray

from inferloom_grammar._engine import DEAD, Automaton, steps_to_the_end
from inferloom_grammar._expressions import UNBOUNDED
from inferloom_grammar._vocabulary import Vocabulary

_MAX_SPELLED_BYTES = 1024
_MAX_REMEMBERED = 16_384


class Endings:
    """A count here is never too low, and the first token of an ending lowers it by one.

    So once the end is within reach, some token always keeps it there.
    """

    def __init__(self, automaton: Automaton, vocabulary: Vocabulary):
        self._automaton = automaton
        self._vocabulary = vocabulary
        self._texts: dict[int, bytes] = {}
        self._counts: dict[bytes, int] = {}
        self._farthest: dict[int, int] = {}

    def fits(self, state: int, tokens: int) -> bool:
        return self._bytewise(state) <= tokens or self.tokens_needed(state) <= tokens

    def tokens_needed(self, state: int) -> int:
        if self._automaton.distance(state) > _MAX_SPELLED_BYTES:
            return self._bytewise(state)
        return self._count(self._text(state))

    def too_late(self, state: int, tokens: int) -> NDArray[np.bool_] | None:
        """Flags the tokens after which `tokens` more are not enough. None if there are none."""
        if self._farthest.get(state, UNBOUNDED) <= tokens:
            return None
        after = np.frombuffer(self._automaton.successors(state, self._vocabulary.trie), np.int32)
        flags = np.zeros(after.max() + 1, bool)
        flags[after] = True
        flags[DEAD] = False
        reached = np.flatnonzero(flags).tolist()
        self._farthest[state] = max(map(self._bytewise, reached), default=0)
        flags[reached] = [not self.fits(each, tokens) for each in reached]
        return flags[after] if flags.any() else None

    def _bytewise(self, state: int) -> int:
        return self._automaton.distance(state) if self._vocabulary.has_byte_tokens else UNBOUNDED

    def _text(self, state: int) -> bytes:
        if len(self._texts) > _MAX_REMEMBERED:
            self._texts, self._counts = {}, {}
        texts, path = self._texts, []
        for byte, after in steps_to_the_end(self._automaton, state):
            if state in texts:
                break
            path.append((state, byte))
            state = after
        text = texts.get(state, b"")
        for state, byte in reversed(path):
            text = texts[state] = byte + text
        return text

    def _count(self, text: bytes) -> int:
        """Take the longest token each time."""
        counts, rests = self._counts, []
        while text and text not in counts:
            rests.append(text)
            length = self._vocabulary.longest_prefix(text)
            if not length:
                return UNBOUNDED
            text = text[length:]
        known = counts.get(text, 0)
        counts.update(zip(reversed(rests), itertools.count(known + 1), strict=False))
        return known + len(rests)
