"""How far a costly drafter should guess, from what guesses cost and how many prove right."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence

import numpy as np

from inferloom.arrays import Floats

_FIRST_ACCEPTANCE = 0.6
_WEIGHT_OF_A_GUESS = 0.1
_FIRST_PAUSE = 16
_PAUSE_GROWTH = 4
_LONGEST_FIRST_PAUSE = 256
_TRIALS_IN_A_ROW = 3  # the first has to catch up with the text, and then the others cost little
_COST_OF_A_ROW = 0.05  # what checking one more guess adds to a step of the model


class Costs:
    """The time of a guess beside that of a step, as measured while the model runs."""

    def __init__(self) -> None:
        self._guess_seconds: float | None = None
        self._step_seconds: float | None = None
        self._last_round_ended: float | None = None

    @contextlib.contextmanager
    def timing_round(self) -> Iterator[None]:
        """The time between two rounds of guesses counts as one step of the model."""
        if self._last_round_ended is not None:
            self.note_step(time.perf_counter() - self._last_round_ended)
        yield
        self._last_round_ended = time.perf_counter()

    def note_guess(self, seconds: float) -> None:
        self._guess_seconds = _smoothed(self._guess_seconds, seconds)

    def note_step(self, seconds: float) -> None:
        self._step_seconds = _smoothed(self._step_seconds, seconds)

    @property
    def least_chance(self) -> float:
        """A guess pays if it is likelier than this to save a step."""
        if not self._guess_seconds or not self._step_seconds:
            return _COST_OF_A_ROW
        return self._guess_seconds / self._step_seconds + _COST_OF_A_ROW


def _smoothed(estimate: float | None, sample: float) -> float:
    """Quick to fall and slow to rise, since prompts and idle time lengthen some samples."""
    if estimate is None or sample < estimate / 2:
        return sample
    return estimate + (min(sample, 1.5 * estimate) - estimate) / 8


class Pace:
    """One text's acceptance rate. While that is too low, drafting backs off exponentially."""

    def __init__(self, costs: Costs, earlier: "Pace | None"):
        self._costs = costs
        self._acceptance: float = earlier._acceptance if earlier else _FIRST_ACCEPTANCE
        self._pause: int = min(earlier._pause, _LONGEST_FIRST_PAUSE) if earlier else _FIRST_PAUSE
        self._next_trial = self._failed_trials = 0
        self.guesses: list[int] = []
        """Those of the present round."""
        self._probabilities: list[float] = []
        self._length = 0

    def start_round(self, tokens: Sequence[int]) -> bool:
        """Learn from the text what became of the last guesses. Return whether to make more."""
        self.note(self.guesses, tokens[self._length : self._length + len(self.guesses)])
        self.guesses, self._probabilities, self._length = [], [], len(tokens)
        return self.should_start(len(tokens))

    def add_guess(self, token: int, logits: Floats) -> bool:
        """`logits` are the likeliest tokens' at least. Return whether to guess once more."""
        self.guesses.append(token)
        self._probabilities.append(1 / float(np.exp(logits - logits.max()).sum()))
        return self.should_go_on(self._probabilities)

    def note(self, guessed: Sequence[int], chosen: Sequence[int]) -> None:
        for guess, token in zip(guessed, chosen, strict=False):
            self._acceptance += _WEIGHT_OF_A_GUESS * ((guess == token) - self._acceptance)
            if guess != token:
                return
            self._next_trial = self._failed_trials = 0
            self._pause = max(_FIRST_PAUSE, self._pause // _PAUSE_GROWTH)

    def should_start(self, length: int) -> bool:
        if self._acceptance > self._costs.least_chance:
            return True
        if length < self._next_trial:
            return False
        self._failed_trials += 1  # until `note` says otherwise
        if self._failed_trials % _TRIALS_IN_A_ROW == 0:
            self._next_trial = length + self._pause
            self._pause *= _PAUSE_GROWTH
        return True

    def should_go_on(self, probabilities: Sequence[float]) -> bool:
        """After guesses to which the drafter gave these probabilities.

        A greedy model agrees with a guess more often than its probability says, hence the root.
        """
        chance = math.sqrt(math.prod(probabilities)) * self._acceptance
        if self._acceptance < _FIRST_ACCEPTANCE:  # then the drafter's confidence means less
            chance = min(chance, self._acceptance ** (len(probabilities) + 1))
        return chance > self._costs.least_chance
