"""The sampler that holds generation to a grammar."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from inferloom.errors import InvalidInput
from inferloom.sampling import Logits, Sampler, SamplerContext
from inferloom_grammar._compiler import compile_source
from inferloom_grammar._engine import shortest_ending
from inferloom_grammar._expressions import UNBOUNDED
from inferloom_grammar._forcing import forced_tokens
from inferloom_grammar._limits import GrammarError, explained
from inferloom_grammar._sources import Source, source_of
from inferloom_grammar._vocabulary import Mask

# For each byte of a mask, the highest logit that each of its eight tokens may keep.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BITS, np.inf, -np.inf).astype(np.float32)


def create(options: Mapping[str, Any], context: SamplerContext) -> Sampler | None:
    source = source_of(options)
    if source is None:
        raise InvalidInput("finish_json needs json_schema, or another constraint to finish.")
    return GrammarSampler(source, context, options["finish_json"], options["fast_forward"])


def describe_schema(options: Mapping[str, Any]) -> str:
    source = source_of(options)
    if source is None or source.kind != "json_schema":
        raise InvalidInput("describe_schema needs json_schema.")
    return f"Answer with JSON that follows this JSON Schema:\n{source.text}"


class GrammarSampler(Sampler):
    def __init__(self, source: Source, context: SamplerContext, finishes: bool, forwards: bool):
        grammar = compile_source(context.tokenizer, source)
        if grammar._items and (finishes or forwards):
            raise InvalidInput("finish_json and fast_forward do not work with GBNF's token items.")
        self._source = source
        self._context = context
        self._vocabulary = grammar._vocabulary
        self._matcher = grammar.matcher(drops_leading_space=context.drops_leading_space)
        self._finishes, self._forwards = finishes, forwards
        self._tokens_left = context.max_tokens - 1  # one is kept for the end token
        if finishes:
            self._check_room()

    def _check_room(self) -> None:
        with explained():
            needed = self._matcher._cache.endings.tokens_needed(self._matcher._state)
        if needed == UNBOUNDED:
            raise GrammarError("finish_json found no short answer that this vocabulary can spell.")
        if needed > self._tokens_left:
            raise InvalidInput(
                f"finish_json needs room for {needed + 1} tokens to be sure of a whole answer, but "
                f"there is room for {self._context.max_tokens}. Raise max_tokens."
            )

    def apply(self, logits: Logits) -> None:
        mask, rows = self._mask(), self._context.vocabulary_size
        octets = mask.astype("<u4", copy=False).view(np.uint8)
        if len(logits) == rows and 8 * np.bitwise_count(mask).sum() > rows:
            ceilings = _CEILINGS.take(octets, axis=0).ravel()[:rows]
            covered = logits.values[: len(ceilings)]
            np.minimum(covered, ceilings, out=covered)
            logits.values[len(ceilings) :] = -np.inf
        else:  # few tokens are quicker to keep, and make the later samplers cheap
            allowed = np.unpackbits(octets, count=rows, bitorder="little").view(bool)
            logits.keep(allowed if len(logits) == rows else allowed[logits.tokens])

    def _mask(self) -> Mask:
        matcher = self._matcher
        mask = matcher.mask()
        with explained():
            if self._finishes:
                late = matcher._cache.endings.too_late(matcher._state, self._tokens_left - 1)
                if late is not None:
                    mask &= ~self._vocabulary.pack(late)
            if mask.any() or matcher.is_complete():
                return mask
            wanted = shortest_ending(matcher._cache.automaton, matcher._state, 16)
        raise GrammarError(
            f"The grammar goes on with {wanted!r}, but this vocabulary has no token for that."
        )

    def accept(self, token: int) -> None:
        if not self._matcher.accept(token):
            raise GrammarError(f"Another sampler chose token {token}, which the grammar forbids.")
        self._tokens_left -= 1

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.fork()
        return twin

    def forced_tokens(self) -> Sequence[int]:
        if not self._forwards:
            return ()
        cache, state, pieces = self._matcher._cache, self._matcher._state, self._vocabulary.pieces
        with explained():
            tokens = forced_tokens(
                cache.automaton, state, self._context.tokenizer, self._vocabulary
            )
            if self._finishes:
                after = cache.automaton.step(state, b"".join(pieces[token] for token in tokens))
                if not cache.endings.fits(after, self._tokens_left - len(tokens)):
                    return ()
        return tokens

    def parser(self) -> Callable[[str], Any] | None:
        return self._source.parse if self._source.load else None
