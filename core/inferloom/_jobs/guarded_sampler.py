"""A sampler plugin, whose results are checked and whose errors name it."""

import math
import operator
from collections.abc import Callable
from typing import Any

import attrs

from inferloom._plugins.guard import guarded
from inferloom.errors import PluginError
from inferloom.sampling import Logits, Sampler


@attrs.frozen
class GuardedSampler:
    _name: str
    _sampler: Sampler
    _vocabulary_size: int

    @property
    def keeps_best(self) -> int | None:
        return self._sampler.keeps_best

    @property
    def lowers_at_most(self) -> int | None:
        return self._sampler.lowers_at_most

    def apply(self, logits: Logits) -> bool:
        """Return whether any token is left."""
        best = guarded("sampler", self._name, self._apply, logits)
        if math.isnan(best):
            raise PluginError(f"The sampler {self._name!r} put a NaN among the logits.")
        return best > -math.inf

    def accept(self, token: int) -> None:
        guarded("sampler", self._name, self._sampler.accept, token)

    def fork(self) -> "GuardedSampler":
        twin = guarded("sampler", self._name, self._sampler.fork)
        if twin is None:
            raise PluginError(f"The sampler {self._name!r} returned nothing from fork().")
        return GuardedSampler(self._name, twin, self._vocabulary_size)

    def forced_tokens(self) -> list[int]:
        tokens = guarded("sampler", self._name, self._forced_tokens)
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary_size:
            raise PluginError(
                f"The sampler {self._name!r} forced the tokens {tokens!r:.80}, but this model's "
                f"ids run from 0 to {self._vocabulary_size - 1}."
            )
        return tokens

    def parser(self) -> Callable[[str], Any] | None:
        return guarded("sampler", self._name, self._sampler.parser)

    def _apply(self, logits: Logits) -> float:
        self._sampler.apply(logits)
        return float(logits.values[logits.values.argmax()]) if len(logits) else -math.inf

    def _forced_tokens(self) -> list[int]:
        return list(map(operator.index, self._sampler.forced_tokens() or ()))
