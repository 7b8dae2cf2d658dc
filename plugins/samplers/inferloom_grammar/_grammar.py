"""A compiled grammar, which threads share, and the matcher that follows one text through it."""

import threading
from typing import Self

import numpy as np

from inferloom_grammar import _limits
from inferloom_grammar._automaton import DEAD, FINISHED, Automaton, load
from inferloom_grammar._bytecode import Bytecode
from inferloom_grammar._endings import Endings
from inferloom_grammar._limits import limit_errors
from inferloom_grammar._token_index import Mask, TokenIndex
from inferloom_grammar._token_items import TokenItems

_TOKENS_BETWEEN_SIZE_CHECKS = 256


class StateCache:
    """An automaton and the masks of its states. When it is full, a new one takes its place."""

    def __init__(self, bytecode: Bytecode, token_index: TokenIndex):
        self.automaton: Automaton = load(bytecode, token_index.longest_token)
        self.max_bytes = self.automaton.size() + _limits.CACHED_STATE_BYTES
        self.masks: dict[int, Mask] = {}
        self.endings = Endings(self.automaton, token_index)

    def is_full(self) -> bool:
        return self.automaton.size() > self.max_bytes


class Grammar:
    """A grammar compiled for one tokenizer. Safe to use from several threads."""

    def __init__(self, bytecode: Bytecode, token_index: TokenIndex):
        self._bytecode = bytecode
        self._token_index = token_index
        self._token_items = (
            TokenItems(bytecode.token_sets, token_index) if bytecode.token_sets else None
        )
        self._cache = StateCache(bytecode, token_index)
        self._lock = threading.Lock()

    def matcher(self, *, drops_leading_space: bool | None = None) -> "Matcher":
        """Start a text.

        With `drops_leading_space`, one space at its very start is no part of it. The default is
        what the tokenizer's `decode` does.
        """
        if drops_leading_space is None:
            drops_leading_space = self._token_index.adds_leading_space
        with limit_errors():
            return Matcher(self, bool(drops_leading_space))

    def _cache_with_room(self) -> StateCache:
        with self._lock:
            if self._cache.is_full():
                self._cache = StateCache(self._bytecode, self._token_index)
            return self._cache

    def _mask(self, cache: StateCache, state: int) -> Mask:
        automaton, token_index = cache.automaton, self._token_index
        state = automaton.relaxed(state)
        mask = cache.masks.get(state)
        if mask is None:
            mask = np.frombuffer(automaton.mask(state, token_index.trie), np.uint32)
            if self._token_items:
                mask = self._token_items.mask(automaton, state, mask)
            if automaton.is_complete(state):
                mask |= token_index.end_mask
            with self._lock:
                cache.masks[state] = mask
                if len(cache.masks) * mask.nbytes > _limits.CACHED_MASK_BYTES:
                    del cache.masks[next(iter(cache.masks))]
        return mask

    def _after(self, automaton: Automaton, state: int, token: int) -> int:
        piece = self._token_index.pieces[token]
        after = automaton.step(state, piece) if piece else DEAD
        if self._token_items:
            after = self._token_items.after(automaton, state, token, after)
        if not piece and token in self._token_index.end_tokens:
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
        self._replay_in_cache_with_room()

    def mask(self) -> Mask:
        """A fresh array in which bit `t % 32` of word `t // 32` is set if token t may come next."""
        mask = self._cache.masks.get(self._state)
        if mask is None:
            with limit_errors():
                self._make_room()
                mask = self._grammar._mask(self._cache, self._state)
        return mask.copy()

    def accept(self, token: int) -> bool:
        """Move past a token. Returns False, and changes nothing, if it may not come next."""
        if not 0 <= token < self._grammar._token_index.size:
            return False
        try:
            if (len(self._tokens) + 1) % _TOKENS_BETWEEN_SIZE_CHECKS == 0:
                self._make_room()
            state = self._grammar._after(self._cache.automaton, self._state, token)
        except OverflowError as failure:  # not `limit_errors`: a `try` is free on this hot path
            raise _limits.limit_error(failure) from None
        if state == DEAD:
            return False
        self._state = state
        self._tokens.append(token)
        return True

    def is_complete(self) -> bool:
        """Whether the text so far is a whole sentence of the grammar."""
        with limit_errors():
            return self._cache.automaton.is_complete(self._state)

    def fork(self) -> Self:
        """An independent matcher at the same place."""
        forked = object.__new__(type(self))
        forked.__dict__.update(self.__dict__, _tokens=self._tokens.copy())
        return forked

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, memo: object) -> Self:
        return self.fork()

    def _make_room(self) -> None:
        if self._cache.is_full():
            self._replay_in_cache_with_room()

    def _replay_in_cache_with_room(self) -> None:
        """State ids belong to one automaton, so the tokens so far are fed to the new one."""
        cache = self._grammar._cache_with_room()
        state = cache.automaton.start(self._drops_leading_space)
        for token in self._tokens:
            state = self._grammar._after(cache.automaton, state, token)
        if self._tokens:
            # A long text may fill the new cache by itself, and force a replay for every token.
            cache.max_bytes = max(cache.max_bytes, 2 * cache.automaton.size())
        self._cache, self._state = cache, state
