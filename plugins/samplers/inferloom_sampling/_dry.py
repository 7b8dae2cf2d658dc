"""DRY ("don't repeat yourself"): a penalty on the token that would extend a repeated passage."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferloom import Logits, Option, Sampler, SamplerContext, SamplerKind
from inferloom_sampling._shared import LARGEST_FACTOR, LARGEST_SHIFT, WindowSampler

MAX_BREAKERS = 256
MAX_BREAKER_CHARACTERS = 256


class Dry(WindowSampler):
    def __init__(self, options: Mapping[str, Any], context: SamplerContext):
        super().__init__(context.prompt, options["dry_penalty_last_n"])
        self._tokenizer = context.tokenizer
        self._multiplier: float = options["dry_multiplier"]
        self._base: float = options["dry_base"]
        self._allowed: int = options["dry_allowed_length"]
        # Stop at the length where the penalty reaches LARGEST_SHIFT: more could overflow.
        self._longest = self._allowed
        if self._base > 1:
            self._longest += int(math.log(LARGEST_SHIFT, self._base))

        self._breakers = [text.encode() for text in options["dry_sequence_breakers"]]
        self._last_bytes = b""
        self._tokens_since_breaker = 0
        for token in self.recent.tolist():
            self._look_for_breaker(token)

    def accept(self, token: int) -> None:
        super().accept(token)
        self._look_for_breaker(token)

    def apply(self, logits: Logits) -> None:
        lengths = self._repeat_lengths()
        repeats = np.flatnonzero(lengths >= self._allowed)
        # In ascending order, so that each token is left with the longest repeat that it extends.
        repeats = repeats[np.argsort(lengths[repeats])]
        longest = dict(zip(self.recent[repeats + 1].tolist(), lengths[repeats], strict=True))
        penalties = {
            token: self._multiplier * self._base ** (length - self._allowed)
            for token, length in longest.items()
            if not any(breaker in self._bytes(token) for breaker in self._breakers)
        }
        indices, present = logits.locate(list(penalties))
        logits.values[indices] -= np.array(list(penalties.values()), np.float32)[present]

    def _repeat_lengths(self) -> NDArray[np.intp]:
        """For each earlier position, the length of the window's suffix that also ends there."""
        ends = np.arange(len(self.recent) - 1)
        lengths = np.zeros_like(ends)
        for back in range(min(self._tokens_since_breaker, self._longest, len(ends))):
            ends = ends[ends >= back]
            ends = ends[self.recent[ends - back] == self.recent[-1 - back]]
            if not len(ends):
                break
            lengths[ends] += 1
        return lengths

    def _look_for_breaker(self, token: int) -> None:
        """A breaker may be spread over several tokens. It counts from the one that ends it."""
        text = self._last_bytes + self._bytes(token)
        ends_here = any(
            breaker in text[max(0, len(self._last_bytes) - len(breaker) + 1) :]
            for breaker in self._breakers
        )
        self._tokens_since_breaker = 0 if ends_here else self._tokens_since_breaker + 1
        self._last_bytes = text[-4 * MAX_BREAKER_CHARACTERS :]

    def _bytes(self, token: int) -> bytes:
        if not self._breakers or token >= len(self._tokenizer):
            return b""
        return self._tokenizer.token_bytes(token, show_special=True)


def _breakers(given: Any) -> tuple[str, ...]:
    if not isinstance(given, list | tuple) or not all(
        isinstance(text, str) and 0 < len(text) <= MAX_BREAKER_CHARACTERS for text in given
    ):
        raise ValueError(
            f"it must be a list of strings of 1 to {MAX_BREAKER_CHARACTERS} characters"
        )
    if len(given) > MAX_BREAKERS:
        raise ValueError(f"the limit is {MAX_BREAKERS} breakers")
    "".join(given).encode()  # refuses half a surrogate pair
    return () if list(given) == ["none"] else tuple(given)


def _create(options: Mapping[str, Any], context: SamplerContext) -> Sampler | None:
    if options["dry_multiplier"] == 0 or options["dry_penalty_last_n"] == 0:
        return None
    return Dry(options, context)


KIND = SamplerKind(
    name="dry",
    order=200,
    create=_create,
    options=(
        Option(
            name="dry_multiplier",
            help="The penalty for extending a repeated passage; 0 is off.",
            type=float,
            default=0.0,
            minimum=0,
            maximum=LARGEST_FACTOR,
        ),
        Option(
            name="dry_base",
            help="The factor by which that penalty grows with each further token.",
            type=float,
            default=1.75,
            minimum=1,
        ),
        Option(
            name="dry_allowed_length",
            help="The longest repeat, in tokens, that goes unpunished.",
            type=int,
            default=2,
            minimum=0,
            maximum=LARGEST_FACTOR,
        ),
        Option(
            name="dry_penalty_last_n",
            help="How many of the last tokens DRY looks at; 0 is off and -1 is all.",
            type=int,
            default=64,
            minimum=-1,
        ),
        Option(
            name="dry_sequence_breakers",
            help='Text across which no repeat is counted; "none" for no such text.',
            type=list,
            default=("\n", ":", '"', "*"),
            convert=_breakers,
            flags=("--dry-sequence-breaker",),
        ),
    ),
)
