"""Repeat, frequency and presence penalties on the tokens seen lately."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferloom import Logits, Option, Sampler, SamplerContext, SamplerKind
from inferloom_sampling._shared import LARGEST_FACTOR, WindowSampler


class Penalties(WindowSampler):
    def __init__(
        self, prompt: Sequence[int], last_n: int, repeat: float, frequency: float, presence: float
    ):
        super().__init__(prompt, last_n)
        self._repeat, self._frequency, self._presence = repeat, frequency, presence
        if last_n > 0 and repeat >= 1 and min(frequency, presence) >= 0:
            self.lowers_at_most = last_n

    def apply(self, logits: Logits) -> None:
        tokens, counts = np.unique(self.recent, return_counts=True)
        indices, present = logits.locate(tokens)
        values = logits.values[indices]
        scaled = np.where(values > 0, values / self._repeat, values * self._repeat)
        logits.values[indices] = scaled - (counts[present] * self._frequency + self._presence)


def _create(options: Mapping[str, Any], context: SamplerContext) -> Sampler | None:
    strengths = (
        options["repeat_penalty"],
        options["frequency_penalty"],
        options["presence_penalty"],
    )
    if options["repeat_last_n"] == 0 or strengths == (1, 0, 0):
        return None
    return Penalties(context.prompt, options["repeat_last_n"], *strengths)


KIND = SamplerKind(
    name="penalties",
    order=100,
    create=_create,
    options=(
        Option(
            name="repeat_penalty",
            help="Divide the logit of a token seen lately by this; 1 is off.",
            type=float,
            default=1.0,
            minimum=1 / LARGEST_FACTOR,
            maximum=LARGEST_FACTOR,
        ),
        Option(
            name="frequency_penalty",
            help="Subtract this from a token's logit for each time that it was seen lately.",
            type=float,
            default=0.0,
            minimum=-LARGEST_FACTOR,
            maximum=LARGEST_FACTOR,
        ),
        Option(
            name="presence_penalty",
            help="Subtract this once from the logit of a token seen lately.",
            type=float,
            default=0.0,
            minimum=-LARGEST_FACTOR,
            maximum=LARGEST_FACTOR,
        ),
        Option(
            name="repeat_last_n",
            help="How many of the last tokens the penalties look at; 0 is off and -1 is all.",
            type=int,
            default=64,
            minimum=-1,
        ),
    ),
)
