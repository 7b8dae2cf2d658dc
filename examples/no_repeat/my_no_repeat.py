"""A sampler that never lets the same n tokens in a row come twice."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import inferloom


class NoRepeat(inferloom.Sampler):
    def __init__(self, size: int, prompt: Sequence[int]):
        self.size = size
        self.history = list(prompt)

    def apply(self, logits: inferloom.Logits) -> None:
        history, length = self.history, self.size - 1
        ending = history[len(history) - length :]
        banned = [
            history[place]
            for place in range(length, len(history))
            if history[place - length : place] == ending
        ]
        indices, _ = logits.locate(banned)
        logits.values[indices] = -math.inf

    def accept(self, token: int) -> None:
        self.history.append(token)


def create(options: Mapping[str, Any], context: inferloom.SamplerContext) -> NoRepeat | None:
    size = options["no_repeat_ngram"]
    return NoRepeat(size, context.prompt) if size else None


@inferloom.hookimpl
def inferloom_samplers() -> list[inferloom.SamplerKind]:
    option = inferloom.Option(
        name="no_repeat_ngram",
        help="Never repeat a run of this many tokens; 0 is off.",
        type=int,
        default=0,
        minimum=0,
    )
    # An order below 0 makes it a constraint, which runs before the filters narrow the field.
    return [inferloom.SamplerKind(name="no_repeat", options=(option,), create=create, order=-10)]
