"""What several samplers build on."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from inferloom import Logits, Sampler
from inferloom.sampling import largest

# Far beyond any real logit, and far enough below float32's limit that sums stay finite.
LARGEST_SHIFT = 1e15
LARGEST_FACTOR = 1e6

MAX_TO_SORT = 2048


class ShallowSampler(Sampler):
    """Never changes its state in place, so a shallow copy is enough for a fork."""

    def fork(self) -> Self:
        return copy.copy(self)


class WindowSampler(ShallowSampler):
    """Remembers the last `size` tokens, those of the prompt included, or all for a size of -1."""

    def __init__(self, prompt: Sequence[int], size: int):
        self._window = slice(None) if size < 0 else slice(-size, None)
        self.recent = np.array(prompt[self._window], np.intp)

    def accept(self, token: int) -> None:
        self.recent = np.append(self.recent, token)[self._window]


def drop_banned(logits: Logits) -> None:
    """Remove the tokens at -inf, which would spoil a count, a mean or an entropy."""
    if logits.values.min() == -np.inf:
        logits.keep(logits.values > -np.inf)


def keep_best(logits: Logits, count: int) -> None:
    """Keep `count` tokens. Among equals, the lower ids stay."""
    if count >= len(logits):
        return
    if count <= MAX_TO_SORT:
        logits.keep(largest(logits.values, count))
        return
    threshold = np.partition(logits.values, -count)[-count]
    kept = logits.values > threshold
    kept[np.flatnonzero(logits.values == threshold)[: count - np.count_nonzero(kept)]] = True
    logits.keep(kept)


def entropy(logits: Logits) -> float:
    """In nats. No value may be -inf."""
    shifted = logits.values - logits.values.max()
    weights = np.exp(shifted)
    total = weights.sum()
    return float(np.log(total) - (weights * shifted).sum() / total)
