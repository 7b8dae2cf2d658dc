"""Prompt lookup: guesses the tokens that followed an earlier occurrence of the last n-gram."""

from collections.abc import Mapping, Sequence

from inferloom.drafts import Drafter, Text

_MATCH_TOKENS = 3
_MAX_PROOF_TOKENS = 32


class PromptLookup(Drafter):
    def __init__(self) -> None:
        self._matches: dict[Text, _Match] = {}

    def guess(self, limits: Mapping[Text, int]) -> Mapping[Text, Sequence[int]]:
        for text in limits:
            if text not in self._matches:
                self._matches[text] = _Match(text)
        return {text: self._matches[text].guess(limit) for text, limit in limits.items()}

    def forget(self, text: Text) -> None:
        self._matches.pop(text, None)


class _Match:
    """Follows the latest earlier occurrence of one text's last n-gram.

    A wrong guess costs time, so a match must first predict some real tokens before its guesses
    are run. The longer it stays right, the more are run at once; each miss demands more proof.
    """

    def __init__(self, text: Text):
        self._text = text
        self._history = [*text.encoder_input, *text.tokens[: text.prompt_length]]
        self._indexed = _MATCH_TOKENS
        self._place_after: dict[tuple[int, ...], int] = {}
        self._cursor: int | None = None
        self._streak = 0
        self._proof_needed = 1
        self._outstanding = 0

    def _accept(self, token: int) -> None:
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

    def guess(self, limit: int) -> list[int]:
        for token in self._text.tokens[len(self._history) - len(self._text.encoder_input) :]:
            self._accept(token)
        if self._cursor is None or self._streak < self._proof_needed:
            return []
        count = min(limit, 2 * self._streak)
        guesses = self._history[self._cursor : self._cursor + count]
        self._outstanding = len(guesses)
        return guesses

    def _find(self) -> int | None:
        history = self._history
        for place in range(self._indexed, len(history)):
            self._place_after[tuple(history[place - _MATCH_TOKENS : place])] = place
        self._indexed = max(self._indexed, len(history))
        return self._place_after.get(tuple(history[-_MATCH_TOKENS:]))
