"""A compiled grammar, which threads share, and the matcher that follows one text through it."""

import threading
from typing import Self

import numpy as np

from inferloom_grammar import _limits
from inferloom_grammar._endings import Endings
from inferloom_grammar._engine import DEAD, FINISHED, Automaton, load
from inferloom_grammar._limits import explained
from inferloom_grammar._program import Program
from inferloom_grammar._token_items import TokenItems
from inferloom_grammar._vocabulary import Mask, Vocabulary

_TOKENS_BETWEEN_SIZE_CHECKS = 256


class StateCache:
    """An automaton and the masks of its states. When it is full, a new one takes its place."""

    def __init__(self, program: Program, vocabulary: Vocabulary):
        self.automaton: Automaton = load(program, vocabulary.longest_token)
        self.max_bytes = self.automaton.size() + _limits.CACHED_STATE_BYTES
        self.masks: dict[int, Mask] = {}
        self.endings = Endings(self.automaton, vocabulary)

    def is_full(self) -> bool:
        return self.automaton.size() > self.max_bytes


class Grammar:
    """A grammar compiled for one tokenizer. Safe to use from several threads."""

    def __init__(self, program: Program, vocabulary: Vocabulary):
        self._program = program
        self._vocabulary = vocabulary
        self._items = TokenItems(program.token_sets, vocabulary) if program.token_sets else None
        self._cache = StateCache(program, vocabulary)
        self._lock = threading.Lock()

    def matcher(self, *, drops_leading_space: bool | None = None) -> "Matcher":
        """Start a text.

        With `drops_leading_space`, one space at its very start is no part of it. The default is
        what the tokenizer's `decode` does.
        """
        if drops_leading_space is None:
            drops_leading_space = self._vocabulary.adds_leading_space
        with explained():
            return Matcher(self, bool(drops_leading_space))

    def _roomy_cache(self) -> StateCache:
        with self._lock:
            if self._cache.is_full():
                self._cache = StateCache(self._program, self._vocabulary)
            return self._cache

    def _mask(self, cache: StateCache, state: int) -> Mask:
        automaton, vocabulary = cache.automaton, self._vocabulary
        state = automaton.relaxed(state)
        mask = cache.masks.get(state)
        if mask is None:
            mask = np.frombuffer(automaton.mask(state, vocabulary.trie), np.uint32)
            if self._items:
                mask = self._items.mask(automaton, state, mask)
            if automaton.is_complete(state):
                mask |= vocabulary.end_mask
            with self._lock:
                cache.masks[state] = mask
                if len(cache.masks) * mask.nbytes > _limits.CACHED_MASK_BYTES:
                    del cache.masks[next(iter(cache.masks))]
        return mask

    def _after(self, automaton: Automaton, state: int, token: int) -> int:
        piece = self._vocabulary.pieces[token]
        after = automaton.step(state, piece) if piece else DEAD
        if self._items:
            after = self._items.after(automaton, state, token, after)
        if not piece and token in self._vocabulary.end_tokens:
            may_end = automaton.is_complete(state) or automaton.is_complete(after)
            return FINISHED if may_end else DEAD
        return after


class Matcher:
    """The place that one text has reached. Use it from one thread at a time."""

    _cache: StateCache
    _state: int

    def __init__(self, grammar: Grammar, drops_leading_space: bool):
        self._grammar = grammar
        self._drops_leading_space = drops_leading_space
        self._tokens: list[int] = []
        self._move_to_roomy_cache()

    def mask(self) -> Mask:
        """A fresh array in which bit `t % 32` of word `t // 32` is set if token t may come next."""
        mask = self._cache.masks.get(self._state)
        if mask is None:
            with explained():
                self._make_room()
                mask = self._grammar._mask(self._cache, self._state)
        return mask.copy()

    def accept(self, token: int) -> bool:
        """Move past a token. Returns False, and changes nothing, if it may not come next."""
        if not 0 <= token < self._grammar._vocabulary.size:
            return False
        try:
            if (len(self._tokens) + 1) % _TOKENS_BETWEEN_SIZE_CHECKS == 0:
                self._make_room()
            state = self._grammar._after(self._cache.automaton, self._state, token)
        except OverflowError as failure:  # as `explained` does, but this costs nothing
            raise _limits.limit_error(failure) from None
        if state == DEAD:
            return False
        self._state = state
        self._tokens.append(token)
        return True

    def is_complete(self) -> bool:
        """Whether the text so far is a whole sentence of the grammar."""
        with explained():
            return self._cache.automaton.is_complete(self._state)

    def fork(self) -> Self:
        """An independent matcher at the same place."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _tokens=self._tokens.copy())
        return twin

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, memo: object) -> Self:
        return self.fork()

    def _make_room(self) -> None:
        if self._cache.is_full():
            self._move_to_roomy_cache()

    def _move_to_roomy_cache(self) -> None:
        """States cannot be carried over, so the text is read again."""
        cache = self._grammar._roomy_cache()
        state = cache.automaton.start(self._drops_leading_space)
        for token in self._tokens:
            state = self._grammar._after(cache.automaton, state, token)
        if self._tokens:  # leave as much room again, or a long text would move at every step
            cache.max_bytes = max(cache.max_bytes, 2 * cache.automaton.size())
        self._cache, self._state = cache, state
