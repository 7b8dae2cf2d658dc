"""Compiles a constraint for a tokenizer, and caches the latest results."""

import threading
import weakref

import attrs

from inferloom.replies import Reply
from inferloom.tokenizer import Tokenizer
from inferloom_grammar import _limits
from inferloom_grammar._automaton import DEAD, Recognizer, shortest_ending
from inferloom_grammar._bytecode import assemble, outside_of
from inferloom_grammar._constraints import KINDS, Constraint
from inferloom_grammar._expressions import Expr
from inferloom_grammar._grammar import Grammar
from inferloom_grammar._limits import GrammarError
from inferloom_grammar._replies import reply_expression
from inferloom_grammar._sharing import OnceCache, Tiers
from inferloom_grammar._token_index import TokenIndex

_MAX_EXAMPLE_BYTES = 20_000


@attrs.frozen
class _TokenizerCache:
    """What is kept for as long as a tokenizer lives. Nothing in it may refer to the tokenizer."""

    token_index: OnceCache[TokenIndex] = attrs.field(factory=lambda: OnceCache(1))
    grammars: OnceCache[Grammar] = attrs.field(factory=lambda: OnceCache(_limits.CACHED_GRAMMARS))
    tiers: Tiers = attrs.field(factory=Tiers)


_caches: dict[int, _TokenizerCache] = {}
_caches_lock = threading.Lock()


def _cache_of(tokenizer: Tokenizer) -> _TokenizerCache:
    if not isinstance(tokenizer, Tokenizer):
        kind = type(tokenizer).__name__
        raise GrammarError(f"A grammar is compiled for model.tokenizer, not for a {kind}.")
    key = id(tokenizer)  # a tokenizer need not be hashable
    with _caches_lock:
        if key not in _caches:
            _caches[key] = _TokenizerCache()
            weakref.finalize(tokenizer, _caches.pop, key)
        return _caches[key]


def compile_constraint(
    tokenizer: Tokenizer, constraint: Constraint | None, reply: Reply | None = None
) -> Grammar:
    """With a `reply`, the constraint holds only its content, and may be missing."""
    cache = _cache_of(tokenizer)
    key = (constraint and (constraint.kind, constraint.text), reply)
    return cache.grammars.get(key, lambda: _compile(tokenizer, constraint, reply, cache))


def _compile(
    tokenizer: Tokenizer, constraint: Constraint | None, reply: Reply | None, cache: _TokenizerCache
) -> Grammar:
    token_index = cache.token_index.get(None, lambda: TokenIndex(tokenizer))
    with _limits.compiling(cache.tiers):
        content = constraint.expression(tokenizer) if constraint else None
        expr = content if reply is None else reply_expression(reply, content)
        assert expr is not None
        grammar = Grammar(assemble(expr, token_index.alphabet), token_index)
        is_dead = grammar._cache.automaton.start(False) == DEAD
        # Calls could be left, which would hide a constraint that allows nothing.
        if constraint and content and (is_dead or (reply and reply.tools)):
            recognizer = recognizer_of(content, constraint)
            if is_dead:
                raise _missing_characters_error(recognizer, constraint, token_index)
        if is_dead:
            raise GrammarError("This model's vocabulary lacks characters that a call needs.")
    return grammar


def recognizer_of(expr: Expr, constraint: Constraint) -> Recognizer:
    """Refuses a constraint that allows nothing, whatever the vocabulary."""
    recognizer = Recognizer(expr)
    if recognizer.matches_nothing():
        reasons = {
            "grammar": ": no way through 'root' comes to an end",
            "json_schema": ": its keywords contradict each other, or it recurs without end",
        }
        noun = KINDS[constraint.kind]
        raise GrammarError(f"No text can satisfy the {noun}{reasons.get(constraint.kind, '')}.")
    return recognizer


def _missing_characters_error(
    recognizer: Recognizer, constraint: Constraint, token_index: TokenIndex
) -> GrammarError:
    example = shortest_ending(recognizer.automaton, recognizer.start, _MAX_EXAMPLE_BYTES)
    missing = dict.fromkeys(outside_of(token_index.alphabet).findall(example))
    names = " or ".join(map(repr, list(missing)[:5])) or "some of its characters"
    return GrammarError(
        f"This model can write no text that satisfies the {KINDS[constraint.kind]}: its vocabulary "
        f"has no token for {names}. Do without them, or use another model."
    )
