"""What a sampler plugin registers, and the logits that it works on."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from inferloom._options.option import Option
from inferloom.arrays import Floats, Ints
from inferloom.errors import PluginError
from inferloom.replies import Reply, ReplyFormat
from inferloom.tokenizer import Tokenizer

__all__ = ["Logits", "Sampler", "SamplerContext", "SamplerKind", "largest"]


class Logits:
    """The candidate tokens, in ascending order of id, and their logits.

    Change `values` in place, with `-inf` for a token that may not come, or drop candidates with
    `keep`, which makes later samplers cheap.
    """

    def __init__(self, values: Floats):
        self.values = values
        self._tokens: NDArray[np.intp] | None = None

    @classmethod
    def _of_tokens(cls, values: Floats, tokens: Ints) -> Self:
        order = tokens.argsort()
        logits = cls(values[order])
        logits._tokens = tokens[order].astype(np.intp)
        return logits

    def __len__(self) -> int:
        return len(self.values)

    @property
    def tokens(self) -> NDArray[np.intp]:
        """The token id of each value."""
        return np.arange(len(self.values)) if self._tokens is None else self._tokens

    def token_at(self, index: int) -> int:
        return index if self._tokens is None else int(self._tokens[index])

    def locate(self, tokens: ArrayLike) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """Return the indices of those of `tokens` that are left, and which of `tokens` they are."""
        wanted = np.asarray(tokens, np.intp)
        if self._tokens is None:
            present = wanted < len(self.values)
            return wanted[present], present
        indices = np.minimum(np.searchsorted(self._tokens, wanted), len(self._tokens) - 1)
        present = self._tokens[indices] == wanted
        return indices[present], present

    def keep(self, which: ArrayLike) -> None:
        """Keep only some entries, given as distinct indices into `values` or as a boolean mask."""
        given = np.asarray(which)
        if given.dtype != np.bool_:
            indices = np.sort(given.astype(np.intp, copy=False))
        elif len(given) == len(self):
            indices = np.flatnonzero(given)
        else:
            raise PluginError(
                f"A sampler's mask has {len(given)} entries, but {len(self)} tokens are left. "
                "Index a mask over the whole vocabulary by logits.tokens."
            )
        self.values = self.values[indices]
        self._tokens = indices if self._tokens is None else self._tokens[indices]

    def probabilities(self) -> Floats:
        """The softmax over the tokens that are left."""
        weights: Floats = np.exp(self.values - self.values.max())
        weights /= weights.sum()
        return weights


def largest(values: NDArray[Any], count: int) -> NDArray[np.intp]:
    """Index the `count` largest values, best first and ties by index, without a full sort."""
    if count <= 0 or not len(values):
        return np.zeros(0, np.intp)
    # Find a threshold cheaply, and sort only the values above it. Lay the values out in columns
    # and take the (count + 1)th largest column maximum. At least `count` values reach that, so
    # none of the largest is below it; and only `count` columns can hold a value above it.
    columns = max(1024, 4 * count)
    maxima = values
    if len(values) >= 2 * columns:
        maxima = values[: len(values) // columns * columns].reshape(-1, columns).max(axis=0)
    if count < len(maxima):
        threshold = np.partition(maxima, -count - 1)[-count - 1]
    else:
        threshold = maxima.min()
    (found,) = (values > threshold).nonzero()
    if len(found) < count:  # the rest tie with the threshold
        found = np.concatenate([found, np.flatnonzero(values == threshold)[: count - len(found)]])
    best: NDArray[np.intp] = found[(-values[found]).argsort(kind="stable")[:count]]
    return best


class Sampler:
    """One stage between a sequence's logits and its next token. Override what you need."""

    greedy: bool = False
    """Asks for the best token in place of a random draw."""

    keeps_best: int | None = None
    """Set it if all that `apply` does is to keep so many of the best, with ties to lower ids."""

    lowers_at_most: int | None = None
    """Set it if all that `apply` does is to lower so many logits or fewer, whatever the rest are.

    From these two it follows how few of the best logits the backend has to hand over.
    """

    def apply(self, logits: Logits) -> None:
        """Change or narrow the logits."""

    def accept(self, token: int) -> None:
        """Learn which token was chosen."""

    def fork(self) -> Self:
        """Return an independent copy, for a beam."""
        return copy.deepcopy(self)

    def forced_tokens(self) -> Sequence[int]:
        """Tokens to append without asking the model. Each is then passed to `accept`."""
        return ()

    def parser(self) -> Callable[[str], Any] | None:
        """The function that turns the finished text into `Completion.parsed`."""
        return None


@attrs.frozen(kw_only=True)
class SamplerContext:
    """What a sampler may know of the request that it is made for."""

    tokenizer: Tokenizer

    vocabulary_size: int
    """The number of logits, which padding rows can make larger than the tokenizer's size."""

    prompt: Sequence[int]
    """The tokens that the answer continues. For an encoder-decoder, those after its start token."""

    max_tokens: int
    """The most that can be generated, an end token included."""

    drops_leading_space: bool
    """Whether one space at the very start of the answer is left out of its text."""

    random: Callable[[], float]
    """Draws from [0, 1), following the request's seed."""

    reply: Reply | None = None
    """What is expected of a chat's answer. None for a plain prompt."""


@attrs.frozen(kw_only=True)
class SamplerKind:
    name: str
    options: tuple[Option, ...]

    create: Callable[[Mapping[str, Any], SamplerContext], Sampler | None]
    """Takes the values of all options. Returns None where they leave this sampler off."""

    order: int
    """Lower runs first. Those below 0 are constraints, which `samplers=` cannot move or drop."""

    shapes_draw: bool = False
    """It only shapes a random draw, so greedy decoding and beam search leave it out."""

    replaces: tuple[str, ...] = ()
    """Samplers that are left out while this one is on."""

    instructions: Callable[[Mapping[str, Any]], str | None] | None = None
    """Text for `chat` to add to the last user message, given the values of all options."""

    holds_answer: Callable[[Mapping[str, Any], ReplyFormat], bool] | None = None
    """Whether, with these options, it constrains a chat's content and lets a thought pass."""
