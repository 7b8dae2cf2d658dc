"""Runs a caller's `logits_processor` and `stopping_criteria` as a sampler."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import inferloom
from inferloom import Logits, Option, Sampler, SamplerContext, SamplerKind
from inferloom.arrays import Floats, Ints

OPTION = "llama_cpp_callbacks"


class LogitsProcessorList(list[Callable[[Ints, Floats], Floats]]):
    def __call__(self, input_ids: Ints, scores: Floats) -> Floats:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class StoppingCriteriaList(list[Callable[[Ints, Floats], bool]]):
    def __call__(self, input_ids: Ints, logits: Floats) -> bool:
        return any(criterion(input_ids, logits) for criterion in self)


class _Callbacks(Sampler):
    def __init__(
        self, process: LogitsProcessorList, stops: StoppingCriteriaList, context: SamplerContext
    ):
        self._process, self._stops = process, stops
        self._end = sorted(context.tokenizer.end_tokens)[:1]
        self._ids = np.array(context.prompt, np.int32)
        self._scores = np.zeros(context.vocabulary_size, np.float32)
        self._has_stopped = False

    def apply(self, logits: Logits) -> None:
        self._scores[:] = logits.values
        logits.values[:] = self._process(self._ids, logits.values)

    def accept(self, token: int) -> None:
        self._ids = np.append(self._ids, np.int32(token))
        self._has_stopped = self._stops(self._ids, self._scores)

    def forced_tokens(self) -> Sequence[int]:
        return self._end if self._has_stopped else ()


def _create(options: Mapping[str, Any], context: SamplerContext) -> Sampler | None:
    given = options[OPTION]
    return None if given is None else _Callbacks(given[0], given[1], context)


@inferloom.hookimpl
def inferloom_samplers() -> list[SamplerKind]:
    option = Option(name=OPTION, type=object, help="Logits processors and stopping criteria.")
    # Before any grammar, so that the callbacks see a logit for every token.
    return [SamplerKind(name=OPTION, options=(option,), create=_create, order=-1000)]
