"""Labels for whole texts, and the work of running a classifier's head."""

from typing import Any, TypeAlias

import numpy as np

from inferloom._engine.task import Work
from inferloom._graph.architecture import Classifier
from inferloom._graph.planning import CLASSES
from inferloom._jobs.pairs import JoinedPairs
from inferloom._jobs.setup import Prompt, Setup
from inferloom._jobs.single_pass import SinglePass, fitted_tokens
from inferloom._options.claimable import ADAPTER
from inferloom._options.option import Option, resolve
from inferloom.arrays import Floats
from inferloom.errors import InvalidInput
from inferloom.results import Label

Classified: TypeAlias = Prompt | tuple[str, str] | list[str]
"""A text, its ids, or a pair of texts."""

HEAD_OPTIONS = {
    option.name: option
    for option in (
        Option(name="truncate", type=bool, default=False, help="Cut a text to the context."),
        ADAPTER,
    )
}


class Labeller:
    """Makes tasks for any number of texts under one set of options."""

    def __init__(self, setup: Setup, **given: Any):
        setup.require("classify")
        assert setup.classifier is not None
        options = resolve(HEAD_OPTIONS, given)
        self._setup, self._head = setup, setup.classifier
        self._truncate, self._adapter = options["truncate"], setup.adapter(options["adapter"])

    def task(self, given: Classified) -> SinglePass[list[Label]]:
        work = head_work(self._setup, *self._tokens(given))
        return SinglePass(self._adapter.on(work), self._labels)

    def _tokens(self, given: Any) -> tuple[list[int], int | None]:
        if not (isinstance(given, list | tuple) and any(isinstance(each, str) for each in given)):
            return fitted_tokens(self._setup, given, truncate=self._truncate), None
        if len(given) != 2 or not all(isinstance(each, str) for each in given):
            raise InvalidInput(f"A pair is two texts, not {given!r:.80}.")
        return JoinedPairs(self._setup, given[0], truncate=self._truncate).tokens(given[1])

    def _labels(self, rows: Floats) -> list[Label]:
        scored = zip(self._head.labels, label_scores(self._head, rows)[0].tolist(), strict=True)
        labels = (Label(label=name, score=score) for name, score in scored)
        return sorted(labels, key=lambda each: -each.score)


def head_work(setup: Setup, tokens: list[int], second_segment: int | None) -> Work:
    """The work that gives the one row which stands for the text."""
    head = setup.classifier
    assert head is not None
    if setup.info.is_encoder_decoder:
        # The decoder reads the same text one place later, and the row is at its end token.
        end = None if setup.found_tokenizer is None else setup.tokenizer.eos_token
        at = max((i for i, token in enumerate(tokens) if token == end), default=len(tokens) - 1)
        start = tokens[-1] if setup.decoder_start_token is None else setup.start_token
        return Work(tokens=[start, *tokens[:at]], encoder_input=tokens, wanted_from=at)
    at = 0
    if head.reads == "last":
        at = max((i for i, token in enumerate(tokens) if token != head.padding_token), default=0)
    if CLASSES not in setup.routines:
        return Work(tokens=tokens[: at + 1], wanted_from=at, reuse_prefix=True)
    return Work(
        routine=CLASSES,
        tokens=tokens,
        wanted_from=at,
        wanted_to=at + 1,
        second_segment=second_segment,
    )


def label_scores(head: Classifier, logits: Floats) -> Floats:
    if head.scores == "softmax":
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        shares: Floats = weights / weights.sum(axis=1, keepdims=True)
        return shares
    return sigmoid(logits) if head.scores == "sigmoid" else logits


def sigmoid(values: Floats) -> Floats:
    result: Floats = np.exp(-np.logaddexp(0, -values))
    return result
