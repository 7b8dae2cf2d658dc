"""Turns whatever goes wrong in a sampler plugin into an error that names it."""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from inferloom.errors import InferloomError, PluginError
from inferloom.sampling import Logits, Sampler

Returned = TypeVar("Returned")


def guarded(name: str, function: Callable[..., Returned], *arguments: Any) -> Returned:
    try:
        return function(*arguments)
    except (InferloomError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(f"The sampler {name!r} failed: {error!r:.300}") from error


@attrs.frozen
class GuardedSampler:
    _name: str
    _sampler: Sampler
    _vocabulary_size: int

    def apply(self, logits: Logits) -> bool:
        """Return whether any token is left."""
        best = guarded(self._name, self._apply, logits)
        if math.isnan(best):
            raise PluginError(f"The sampler {self._name!r} put a NaN among the logits.")
        return best > -math.inf

    def accept(self, token: int) -> None:
        guarded(self._name, self._sampler.accept, token)

    def fork(self) -> "GuardedSampler":
        twin = guarded(self._name, self._sampler.fork)
        if twin is None:
            raise PluginError(f"The sampler {self._name!r} returned nothing from fork().")
        return GuardedSampler(self._name, twin, self._vocabulary_size)

    def forced_tokens(self) -> list[int]:
        tokens = guarded(self._name, self._forced_tokens)
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary_size:
            raise PluginError(
                f"The sampler {self._name!r} forced the tokens {tokens!r:.80}, but this model's "
                f"ids run from 0 to {self._vocabulary_size - 1}."
            )
        return tokens

    def parser(self) -> Callable[[str], Any] | None:
        return guarded(self._name, self._sampler.parser)

    def _apply(self, logits: Logits) -> float:
        self._sampler.apply(logits)
        return float(logits.values[logits.values.argmax()]) if len(logits) else -math.inf

    def _forced_tokens(self) -> list[int]:
        return list(map(operator.index, self._sampler.forced_tokens() or ()))
