"""Prompt lookup: guesses that the text will go on as it did where its last tokens stood before."""

from collections.abc import Sequence

from inferloom._engine.task import MAX_DECODE_TOKENS

_MATCH_TOKENS = 3
_MAX_GUESSES = MAX_DECODE_TOKENS - 1  # with the real token, one tile of the matrix kernels
_MAX_PROOF_TOKENS = 32
# A step with more rows is bound by arithmetic, where even a right guess gains little.
_CHEAP_ROWS = 16


class PromptLookup:
    """Guesses change only how many positions a step covers, never which tokens are chosen.

    A wrong guess costs time, so a match must first predict some real tokens before its guesses
    are run. The longer it stays right, the more are run at once; each miss demands more proof.
    """

    def __init__(self, earlier: Sequence[int]):
        self._history = list(earlier)
        self._indexed = _MATCH_TOKENS
        self._place_after: dict[tuple[int, ...], int] = {}
        self._cursor: int | None = None
        self._streak = 0
        self._proof_needed = 1
        self._outstanding = 0

    def accept(self, token: int) -> None:
        if self._cursor is not None and self._history[self._cursor] == token:
            self._cursor += 1
            self._streak += 1
            self._outstanding = max(0, self._outstanding - 1)
        else:
            if self._outstanding:
                paid_off = self._streak >= self._proof_needed + 2
                doubled = min(2 * self._proof_needed, _MAX_PROOF_TOKENS)
                self._proof_needed = max(1, self._proof_needed // 2) if paid_off else doubled
            self._cursor, self._streak, self._outstanding = None, 0, 0
        self._history.append(token)
        if self._cursor is None:
            self._cursor = self._find()

    def guess(self, limit: int, sequences: int) -> list[int]:
        """Up to `limit` tokens, for a step that so many `sequences` share."""
        if self._cursor is None or self._streak < self._proof_needed:
            return []
        count = min(limit, _MAX_GUESSES, 2 * self._streak, max(0, _CHEAP_ROWS // sequences - 1))
        guesses = self._history[self._cursor : self._cursor + count]
        self._outstanding = len(guesses)
        return guesses

    def _find(self) -> int | None:
        history = self._history
        for place in range(self._indexed, len(history)):
            self._place_after[tuple(history[place - _MATCH_TOKENS : place])] = place
        self._indexed = max(self._indexed, len(history))
        return self._place_after.get(tuple(history[-_MATCH_TOKENS:]))
