"""The sampler that holds generation to a grammar."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from inferloom.errors import InvalidInput
from inferloom.replies import Reply
from inferloom.sampling import Logits, Sampler, SamplerContext
from inferloom_grammar._automaton import shortest_ending
from inferloom_grammar._compiler import compile_constraint
from inferloom_grammar._constraints import Constraint, constraint_of
from inferloom_grammar._expressions import UNBOUNDED
from inferloom_grammar._forcing import forced_tokens
from inferloom_grammar._grammar import Grammar
from inferloom_grammar._limits import GrammarError, limit_errors
from inferloom_grammar._token_index import Mask

# Row b has +inf for each set bit of the mask byte b and -inf for each clear one, so that one
# `minimum` with the logits applies a mask without branches.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BITS, np.inf, -np.inf).astype(np.float32)


def create(options: Mapping[str, Any], context: SamplerContext) -> Sampler | None:
    constraint, reply = constraint_of(options), context.reply
    if constraint is None and not (reply and reply.tools):
        raise InvalidInput("finish_json needs json_schema, tools, or another constraint to finish.")
    if constraint and reply:
        if reply.must_call:
            _check_beside_required_call(constraint)
            constraint = None
        else:
            reply = _around(constraint, reply)
    grammar = compile_constraint(context.tokenizer, constraint, reply)
    return GrammarSampler(
        grammar, constraint, context, options["finish_json"], options["fast_forward"]
    )


def _check_beside_required_call(constraint: Constraint) -> None:
    """Clients send their schema with every turn, and it holds the turn that has no calls."""
    if constraint.kind != "json_schema":
        raise InvalidInput(
            f"A required call has a grammar of its own, so leave out {constraint.kind}."
        )


def _around(constraint: Constraint, reply: Reply) -> Reply | None:
    """What the grammar needs besides the constraint. Only a schema lets calls pass."""
    if not reply.is_held:
        return None
    if constraint.kind != "json_schema":
        reply = attrs.evolve(reply, tools=())
    is_wrapped = reply.format.always_wrapped and reply.start != "content"
    thinks = reply.may_think or reply.start == "thought"
    return reply if reply.tools or thinks or is_wrapped else None


def describe_schema(options: Mapping[str, Any]) -> str:
    constraint = constraint_of(options)
    if constraint is None or constraint.kind != "json_schema":
        raise InvalidInput("describe_schema needs json_schema.")
    return f"Answer with JSON that follows this JSON Schema:\n{constraint.text}"


class GrammarSampler(Sampler):
    def __init__(
        self,
        grammar: Grammar,
        constraint: Constraint | None,
        context: SamplerContext,
        finish_json: bool,
        fast_forward: bool,
    ):
        if grammar._token_items and (finish_json or fast_forward):
            raise InvalidInput("finish_json and fast_forward do not work with GBNF's token items.")
        self._constraint = constraint
        self._context = context
        self._token_index = grammar._token_index
        self._matcher = grammar.matcher(drops_leading_space=context.drops_leading_space)
        self._finish_json, self._fast_forward = finish_json, fast_forward
        self._tokens_left = context.max_tokens - 1  # one is kept for the end token
        if finish_json:
            self._check_room()

    def _check_room(self) -> None:
        with limit_errors():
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
        mask_bytes = mask.astype("<u4", copy=False).view(np.uint8)
        if len(logits) == rows and 8 * np.bitwise_count(mask).sum() > rows:
            ceilings = _CEILINGS.take(mask_bytes, axis=0).ravel()[:rows]
            covered = logits.values[: len(ceilings)]
            np.minimum(covered, ceilings, out=covered)
            logits.values[len(ceilings) :] = -np.inf
        else:  # few are allowed: dropping the rest is quicker, and makes later samplers cheap
            allowed = np.unpackbits(mask_bytes, count=rows, bitorder="little").view(bool)
            logits.keep(allowed if len(logits) == rows else allowed[logits.tokens])

    def _mask(self) -> Mask:
        matcher = self._matcher
        mask = matcher.mask()
        with limit_errors():
            if self._finish_json:
                endings, left = matcher._cache.endings, self._tokens_left
                if not endings.fits(matcher._state, left):  # after tokens that others forced
                    left = endings.tokens_needed(matcher._state)
                over_budget = endings.tokens_over_budget(matcher._state, left - 1)
                if over_budget is not None:
                    mask &= ~self._token_index.pack(over_budget)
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
        forked = copy.copy(self)
        forked._matcher = self._matcher.fork()
        return forked

    def forced_tokens(self) -> Sequence[int]:
        if not self._fast_forward:
            return ()
        cache, state, pieces = self._matcher._cache, self._matcher._state, self._token_index.pieces
        with limit_errors():
            tokens = forced_tokens(
                cache.automaton, state, self._context.tokenizer, self._token_index
            )
            if self._finish_json:
                after = cache.automaton.step(state, b"".join(pieces[token] for token in tokens))
                if not cache.endings.fits(after, self._tokens_left - len(tokens)):
                    return ()
        return tokens

    def parser(self) -> Callable[[str], Any] | None:
        return self._constraint.parse if self._constraint and self._constraint.load else None
