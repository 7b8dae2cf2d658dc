"""Asks a model's drafter once in a step, for all the sequences that want guesses."""

import logging
import operator
from collections.abc import Mapping
from typing import Any

from inferloom._engine.task import MAX_DECODE_TOKENS, Change, Continue, Guess, Task
from inferloom.drafts import Drafter, Text
from inferloom.errors import PluginError

_MAX_GUESSES = MAX_DECODE_TOKENS - 1  # with the real token, one tile of the matrix kernels
# A step with more rows is bound by arithmetic, where even a right guess gains little.
_CHEAP_ROWS = 16

_log = logging.getLogger("inferloom.drafts")


def guess_limit(room: int, sequences: int) -> int:
    """For an answer with so much room left, in a step that so many sequences share."""
    return min(room, _MAX_GUESSES, _CHEAP_ROWS // sequences - 1)


class Drafting:
    def __init__(self, name: str, drafter: Drafter, vocabulary_size: int):
        self._name = name
        self.drafter = drafter
        self._vocabulary_size = vocabulary_size
        self._texts: dict[Text, Task[Any]] = {}

    def resolve(self, changes: Mapping[Task[Any], list[Change]]) -> None:
        """Replace each `Guess` by the `Continue` that it stands for."""
        limits = {}
        for task, listed in changes.items():
            for change in listed:
                if isinstance(change, Guess):
                    limits[change.text], self._texts[change.text] = change.limit, task
        try:
            guesses = self._guess(limits)
        except (Exception, SystemExit) as error:
            raise PluginError(f"The drafter {self._name!r} failed: {error!r:.300}") from error
        for listed in changes.values():
            for index, change in enumerate(listed):
                if isinstance(change, Guess):
                    tokens, draft = change.text.tokens, guesses[change.text]
                    change.drafted.extend(draft)
                    listed[index] = Continue(change.branch, len(tokens) - 1, [tokens[-1], *draft])

    def forget_ended(self) -> None:
        for text in [text for text, task in self._texts.items() if task.future.done()]:
            del self._texts[text]
            try:
                self.drafter.forget(text)
            except Exception as error:  # no request is left to fail
                _log.warning("The drafter %r failed to forget a text: %r", self._name, error)

    def close(self) -> None:
        self.drafter.close()

    def _guess(self, limits: Mapping[Text, int]) -> dict[Text, list[int]]:
        found = self.drafter.guess(dict(limits))
        guesses = {text: list(map(operator.index, found.get(text, ()))) for text in limits}
        for text, draft in guesses.items():
            if len(draft) > limits[text] or not all(0 <= t < self._vocabulary_size for t in draft):
                raise ValueError(
                    f"It guessed {draft!r:.80}, but may give {limits[text]} ids "
                    f"from 0 to {self._vocabulary_size - 1}."
                )
        return guesses
