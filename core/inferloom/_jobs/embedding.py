"""Embeddings and token states."""

import math
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from inferloom._engine.task import Work
from inferloom._graph.architecture import Pooling
from inferloom._graph.planning import BIDIRECTIONAL_STATES, STATES
from inferloom._jobs.setup import Prompt, Setup
from inferloom._jobs.single_pass import SinglePass, fitted_tokens
from inferloom._options.claimable import ADAPTER
from inferloom._options.option import Option, resolve
from inferloom.arrays import Floats
from inferloom.errors import InvalidInput, suggest

_OPTIONS = {
    option.name: option
    for option in (
        Option(name="normalize", type=bool, help="Scale each vector to unit length."),
        Option(name="pooling", type=str, help="How the tokens' states become one vector."),
        Option(name="truncate", type=bool, help="Cut a text to the context."),
        Option(name="instruction", type=str, help="Put before each text, but not pooled."),
        Option(name="bidirectional", type=bool, help="Let tokens see those after them."),
        Option(name="prompt", type=str, help="Put before each text."),
        Option(name="prompt_name", type=str, help="Which of the model's prompts to use."),
        Option(name="dimensions", type=int, minimum=1, help="Keep so many of a vector's values."),
        Option(name="parse_special", type=bool, default=False, help="Match control tokens."),
        ADAPTER,
    )
}


def _weighted_mean(states: Floats, first_position: int) -> Any:
    weights = np.arange(len(states), dtype=np.float32) + (first_position + 1)
    return (states * weights[:, None]).sum(0) / weights.sum()


# Not NumPy's `mean`, whose checks take longer than a sentence's arithmetic.
_POOLINGS: dict[str, Callable[[Floats, int], Any]] = {
    "mean": lambda states, _: states.sum(0) / len(states),
    "cls": lambda states, _: states[0].copy(),
    "last": lambda states, _: states[-1].copy(),
    "max": lambda states, _: states.max(0),
    "weighted_mean": _weighted_mean,
    "mean_sqrt_len": lambda states, _: states.sum(0) / math.sqrt(len(states)),
}


class _Tokens(list[int]):
    """A text's ids, which remember how many of them are left out of the pooling."""

    unpooled = 0


class Embedder:
    """Makes tasks for any number of texts under one set of options."""

    def __init__(self, setup: Setup, **given: Any):
        setup.require("embed")
        options = resolve(_OPTIONS, given, {"normalize": setup.normalize, "pooling": setup.pooling})
        self._setup = setup
        self._options = options
        self._adapter = setup.adapter(options["adapter"])
        self._poolings = self._checked_poolings(is_given=given.get("pooling") is not None)
        self._dimensions = options["dimensions"]
        if (self._dimensions or 0) > (width := setup.info.embedding_width or 0):
            raise InvalidInput(
                f"dimensions={self._dimensions} is more than the {width} that this model gives."
            )
        self.width = self._dimensions or width
        chosen = [n for n in ("instruction", "prompt", "prompt_name") if options[n] is not None]
        if len(chosen) > 1:
            raise InvalidInput(f"Give either {chosen[0]} or {chosen[1]}, not both.")
        self._prefix = self._chosen_prefix()
        self._prefix_option = chosen[0] if chosen and self._prefix else None
        is_pooled = not options["instruction"] and setup.sentences.pools_prompt
        self._unpooled = [] if is_pooled or not self._prefix else self._prefix_ids()
        unmasked = options["bidirectional"] and BIDIRECTIONAL_STATES in setup.routines
        self._routine = BIDIRECTIONAL_STATES if unmasked else STATES

    def tokens(self, text: Prompt) -> _Tokens:
        if isinstance(text, str):
            return self._text_tokens(text)
        if self._prefix_option and not isinstance(text, _Tokens):
            raise InvalidInput(f"{self._prefix_option}= needs texts, not token ids.")
        tokens = _Tokens(fitted_tokens(self._setup, text, truncate=self._options["truncate"]))
        tokens.unpooled = getattr(text, "unpooled", 0)
        return tokens

    def for_embedding(self, text: Prompt) -> SinglePass[Floats]:
        tokens = self.tokens(text)
        wanted = range(tokens.unpooled, len(tokens))
        if not wanted:
            raise InvalidInput("No token of the text is left to pool after the instruction.")
        if self._poolings == ("cls",):
            wanted = range(1) if self._options["instruction"] else wanted[:1]
        elif self._poolings == ("last",):
            wanted = wanted[-1:]
        return SinglePass(self._work(tokens, wanted), lambda rows: self._pool(rows, wanted.start))

    def for_states(self, text: Prompt) -> SinglePass[Floats]:
        tokens = self.tokens(text)
        return SinglePass(self._work(tokens, range(len(tokens))), np.array)

    def _checked_poolings(self, *, is_given: bool) -> tuple[str, ...]:
        pooling, more = self._options["pooling"], self._setup.sentences.more_pooling
        if pooling not in typing.get_args(Pooling):
            raise InvalidInput(
                f"pooling={pooling!r} is not one of {', '.join(typing.get_args(Pooling))}."
            )
        if is_given and more:
            raise InvalidInput("This model joins several poolings, so it takes no pooling=.")
        return (pooling, *more)

    def _chosen_prefix(self) -> str:
        options, settings = self._options, self._setup.sentences
        if (name := options["prompt_name"]) is not None:
            if name not in settings.prompts:
                known = ", ".join(settings.prompts) or "none; give the text itself as prompt="
                raise InvalidInput(
                    f"No prompt is named {name!r:.80}.{suggest(name[:80], settings.prompts)} "
                    f"This model has: {known}."
                )
            return settings.prompts[name]
        choices = (options["instruction"], options["prompt"], self._adapter.prompt)
        return next((each for each in choices if each is not None), settings.default_prompt)

    def _prefix_ids(self) -> list[int]:
        ids = self._setup.tokens(self._prefix, parse_special=self._options["parse_special"])
        return ids[: len(ids) - len(self._setup.tokenizer.suffix_tokens)]

    def _text_tokens(self, text: str) -> _Tokens:
        settings = {name: self._options[name] for name in ("truncate", "parse_special")}
        tokens = _Tokens(fitted_tokens(self._setup, self._prefix + text, **settings))
        tokens.unpooled = len(self._unpooled)
        if self._options["instruction"]:
            # A token that spans the instruction's end is pooled with the text. A prompt is cut
            # off by its length alone, as in sentence-transformers, where the models are trained.
            pairs = enumerate(zip(self._unpooled, tokens, strict=False))
            tokens.unpooled = next((i for i, (a, b) in pairs if a != b), tokens.unpooled)
        return tokens

    def _work(self, tokens: list[int], wanted: range) -> Work:
        work = Work(
            routine=self._routine, tokens=tokens, wanted_from=wanted.start, wanted_to=wanted.stop
        )
        return self._adapter.on(work)

    def _pool(self, states: Floats, first_position: int) -> Floats:
        parts = [_POOLINGS[name](states, first_position) for name in self._poolings]
        vector: Floats = parts[0] if len(parts) == 1 else np.concatenate(parts)
        settings = self._setup.sentences
        if settings.project is not None:
            vector = np.array(settings.project(vector), np.float32)
        vector = vector[: self._dimensions]
        if self._options["normalize"]:
            vector /= max(math.sqrt(vector.dot(vector)), 1e-12)
        return vector[: settings.dimensions]
