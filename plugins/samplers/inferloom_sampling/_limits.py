"""transformers' two rules for summaries and translations: a least length, and no repeats."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferloom import Logits, Option, Sampler, SamplerContext, SamplerKind
from inferloom_sampling._shared import ShallowSampler, WindowSampler


class MinTokens(ShallowSampler):
    def __init__(self, count: int, end_tokens: Sequence[int]):
        self._left, self._end_tokens = count, end_tokens

    def apply(self, logits: Logits) -> None:
        if self._left > 0:
            ends, _ = logits.locate(self._end_tokens)
            kept = logits.values[ends]
            logits.values[ends] = -np.inf
            if logits.values.max() == -np.inf:  # a finished grammar allows nothing else
                logits.values[ends] = kept

    def accept(self, token: int) -> None:
        self._left -= 1


class NoRepeat(WindowSampler):
    def __init__(self, prompt: Sequence[int], size: int):
        super().__init__(prompt, -1)
        self._size = size

    def apply(self, logits: Logits) -> None:
        tokens, before = self.recent, self._size - 1
        repeats = np.arange(before, len(tokens))
        for back in range(1, min(before, len(tokens)) + 1):
            repeats = repeats[tokens[repeats - back] == tokens[-back]]
        logits.values[logits.locate(tokens[repeats])[0]] = -np.inf


def _min_tokens(options: Mapping[str, Any], context: SamplerContext) -> Sampler | None:
    count = options["min_tokens"]
    return MinTokens(count, sorted(context.tokenizer.end_tokens)) if count else None


def _no_repeat(options: Mapping[str, Any], context: SamplerContext) -> Sampler | None:
    size = options["no_repeat_ngram_size"]
    return NoRepeat(context.prompt, size) if size else None


def _count(name: str, help: str, maximum: int | None = None) -> tuple[Option]:
    return (Option(name=name, help=help, type=int, default=0, minimum=0, maximum=maximum),)


KINDS = (
    SamplerKind(
        name="no_repeat_ngram",
        order=-40,
        create=_no_repeat,
        options=_count("no_repeat_ngram_size", "No run of so many tokens comes twice.", 64),
    ),
    SamplerKind(
        name="min_tokens",
        order=-30,
        create=_min_tokens,
        options=_count("min_tokens", "No end token is chosen before so many tokens."),
    ),
)
