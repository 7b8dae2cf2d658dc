"""Asks a model's drafter once in a step, for all the sequences that want guesses."""

import logging
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from inferloom._engine.roster import Roster
from inferloom._engine.step import Step
from inferloom._engine.task import MAX_DECODE_TOKENS, Guess, Task
from inferloom._plugins.guard import guarded
from inferloom.backend import Program
from inferloom.drafts import Drafter, Text

_MAX_GUESSES = MAX_DECODE_TOKENS - 1  # with the real token, one tile of the matrix kernels
# A step with more rows is bound by arithmetic, where even a right guess gains little.
_CHEAP_ROWS = 16

_log = logging.getLogger("inferloom.drafts")


def guess_limit(room: int, sequences: int) -> int:
    """The most guesses for an answer with `room` tokens left, in a step of `sequences`."""
    return min(room, _MAX_GUESSES, _CHEAP_ROWS // sequences - 1)


class InnerDrafter(Drafter):
    """A built-in drafter that works beside the engine's own program, which plugins do not see."""

    program: Program
    roster: Roster

    def note_step(self, step: Step) -> None:
        """The step is about to run."""


class Drafting:
    def __init__(self, name: str, drafter: Drafter, vocabulary_size: int):
        self._name = name
        self._drafter = drafter
        self._inner = drafter if isinstance(drafter, InnerDrafter) else None
        self._vocabulary_size = vocabulary_size
        self._texts: dict[Text, Task[Any]] = {}

    def attach(self, program: Program, roster: Roster) -> None:
        if self._inner is not None:
            self._inner.program, self._inner.roster = program, roster

    def note_step(self, step: Step) -> None:
        if self._inner is not None:
            self._inner.note_step(step)

    def resolve(self, guesses: Sequence[tuple[Task[Any], Guess]]) -> None:
        """Fill in each one's `drafted`."""
        self._texts.update((guess.text, task) for task, guess in guesses)
        limits = {guess.text: guess.limit for _, guess in guesses}
        drafts = guarded("drafter", self._name, self._guess, limits)
        for _, guess in guesses:
            guess.drafted.extend(drafts[guess.text])

    def forget_ended(self) -> None:
        for text in [text for text, task in self._texts.items() if task.future.done()]:
            del self._texts[text]
            try:
                self._drafter.forget(text)
            except Exception as error:  # no request is left to fail
                _log.warning("The drafter %r failed to forget a text: %r", self._name, error)

    def close(self) -> None:
        self._drafter.close()

    def _guess(self, limits: Mapping[Text, int]) -> dict[Text, list[int]]:
        found = self._drafter.guess(dict(limits))
        guesses = {text: list(map(operator.index, found.get(text, ()))) for text in limits}
        for text, draft in guesses.items():
            if len(draft) > limits[text] or not all(0 <= t < self._vocabulary_size for t in draft):
                raise ValueError(
                    f"It guessed {draft!r:.80}, but may give {limits[text]} ids "
                    f"from 0 to {self._vocabulary_size - 1}."
                )
        return guesses
