"""Embeddings and token states."""

import math
import typing
from typing import Any

import numpy as np

from inferloom._engine.task import Work
from inferloom._graph.architecture import Pooling
from inferloom._graph.planning import BIDIRECTIONAL_STATES, STATES
from inferloom._jobs.setup import Prompt, Setup
from inferloom._jobs.single_pass import TOO_LONG, SinglePass
from inferloom._options.option import Option, resolve
from inferloom.arrays import Floats
from inferloom.errors import InvalidInput

_OPTIONS = {
    option.name: option
    for option in (
        Option(name="normalize", type=bool, help="Scale each vector to unit length."),
        Option(name="pooling", type=str, help="How the tokens' states become one vector."),
        Option(name="truncate", type=bool, help="Cut a text to the context."),
        Option(name="instruction", type=str, help="Put before each text, but not pooled."),
        Option(name="bidirectional", type=bool, help="Let tokens see those after them."),
    )
}


class Embedder:
    """Makes tasks for any number of texts under one set of options."""

    def __init__(self, setup: Setup, **given: Any):
        setup.require("embed")
        options = resolve(_OPTIONS, given, {"normalize": setup.normalize, "pooling": setup.pooling})
        pooling, instruction = options["pooling"], options["instruction"]
        if pooling not in typing.get_args(Pooling):
            raise InvalidInput(
                f"pooling={pooling!r} is not one of {', '.join(typing.get_args(Pooling))}."
            )
        self._setup = setup
        self._normalize = options["normalize"]
        self._pooling = pooling
        self._truncate = options["truncate"]
        self._instruction = instruction or ""
        self._instruction_tokens = setup.tokens(instruction) if instruction else []
        unmasked = options["bidirectional"] and BIDIRECTIONAL_STATES in setup.routines
        self._routine = BIDIRECTIONAL_STATES if unmasked else STATES

    def for_embedding(self, text: Prompt) -> SinglePass[Floats]:
        tokens = self._tokens(text)
        pooled = range(self._instruction_length(tokens), len(tokens))
        if not pooled:
            raise InvalidInput("No token of the text is left to pool after the instruction.")
        wanted = {"cls": range(1), "last": pooled[-1:]}.get(self._pooling, pooled)
        return SinglePass(self._work(tokens, wanted), self._pool)

    def for_states(self, text: Prompt) -> SinglePass[Floats]:
        tokens = self._tokens(text)
        return SinglePass(self._work(tokens, range(len(tokens))), np.array)

    def _work(self, tokens: list[int], wanted: range) -> Work:
        return Work(
            routine=self._routine, tokens=tokens, wanted_from=wanted.start, wanted_to=wanted.stop
        )

    def _tokens(self, text: Prompt) -> list[int]:
        setup = self._setup
        is_text = isinstance(text, str)
        if self._instruction and not is_text:
            raise InvalidInput("instruction= needs texts, not token ids.")
        whole = self._instruction + text if isinstance(text, str) else text
        if self._truncate and isinstance(whole, str):
            whole = setup.tokenizer.encode_start(whole, setup.info.context + 1)
        tokens = setup.tokens(whole)
        if not tokens:
            raise InvalidInput("The text is empty, and this model adds no token of its own.")
        if self._truncate and len(tokens) > setup.info.context:
            ending = list(setup.tokenizer.suffix_tokens) if is_text else []
            tokens = tokens[: max(0, setup.info.context - len(ending))] + ending
        setup.check_fits(len(tokens), TOO_LONG)
        return tokens

    def _instruction_length(self, tokens: list[int]) -> int:
        """A token that spans the end of the instruction holds text, so it counts as text."""
        if not self._instruction:
            return 0
        own = self._instruction_tokens
        own = own[: len(own) - len(self._setup.tokenizer.suffix_tokens)]
        differing = (i for i, (a, b) in enumerate(zip(own, tokens, strict=False)) if a != b)
        return next(differing, len(own))

    def _pool(self, states: Floats) -> Floats:
        # Not `mean` and `norm`, whose checks take longer than a sentence's arithmetic.
        vector: Floats = states.max(0) if self._pooling == "max" else states.sum(0) / len(states)
        if self._normalize:
            vector /= max(math.sqrt(vector.dot(vector)), 1e-12)
        return vector
