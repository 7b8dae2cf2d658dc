"""Compiles a source for a tokenizer, and keeps the latest results."""

import threading
import weakref

import attrs

from inferloom.tokenizer import Tokenizer
from inferloom_grammar import _limits
from inferloom_grammar._engine import DEAD, Recognizer, shortest_ending
from inferloom_grammar._expressions import Expr
from inferloom_grammar._grammar import Grammar
from inferloom_grammar._limits import GrammarError
from inferloom_grammar._program import assemble, outside_of
from inferloom_grammar._sources import KINDS, Source
from inferloom_grammar._vocabulary import Vocabulary

_MAX_EXAMPLE_BYTES = 20_000


@attrs.frozen
class _TokenizerCache:
    """What is kept for as long as a tokenizer lives. Nothing in it may refer to the tokenizer."""

    vocabulary: Vocabulary
    grammars: dict[tuple[str, str], Grammar] = attrs.field(factory=dict)
    """By kind and text, the most recently used last."""


_caches: dict[int, _TokenizerCache] = {}
_caches_lock = threading.Lock()
_grammars_lock = threading.Lock()


def _cache_of(tokenizer: Tokenizer) -> _TokenizerCache:
    if not isinstance(tokenizer, Tokenizer):
        kind = type(tokenizer).__name__
        raise GrammarError(f"A grammar is compiled for model.tokenizer, not for a {kind}.")
    key = id(tokenizer)  # a tokenizer need not be hashable
    with _caches_lock:
        if key not in _caches:
            _caches[key] = _TokenizerCache(Vocabulary(tokenizer))
            weakref.finalize(tokenizer, _caches.pop, key)
        return _caches[key]


def compile_source(tokenizer: Tokenizer, source: Source) -> Grammar:
    cache = _cache_of(tokenizer)
    vocabulary, recent = cache.vocabulary, cache.grammars
    key = (source.kind, source.text)
    grammar = recent.get(key)
    if grammar is None:
        with _limits.compiling():
            expr = source.expression(tokenizer)
            grammar = Grammar(assemble(expr, vocabulary.alphabet), vocabulary)
            if grammar._cache.automaton.start(False) == DEAD:
                raise _unspellable(recognizer_of(expr, source), source, vocabulary)
    with _grammars_lock:
        recent.pop(key, None)
        recent[key] = grammar
        if len(recent) > _limits.CACHED_GRAMMARS:
            del recent[next(iter(recent))]
    return grammar


def recognizer_of(expr: Expr, source: Source) -> Recognizer:
    """Refuses a source that allows nothing, whatever the vocabulary."""
    recognizer = Recognizer(expr)
    if recognizer.matches_nothing():
        reasons = {
            "grammar": ": no way through 'root' comes to an end",
            "json_schema": ": its keywords contradict each other, or it recurs without end",
        }
        noun = KINDS[source.kind]
        raise GrammarError(f"No text can satisfy the {noun}{reasons.get(source.kind, '')}.")
    return recognizer


def _unspellable(recognizer: Recognizer, source: Source, vocabulary: Vocabulary) -> GrammarError:
    example = shortest_ending(recognizer.automaton, recognizer.start, _MAX_EXAMPLE_BYTES)
    missing = dict.fromkeys(outside_of(vocabulary.alphabet).findall(example))
    names = " or ".join(map(repr, list(missing)[:5])) or "some of its characters"
    return GrammarError(
        f"This model can write no text that satisfies the {KINDS[source.kind]}: its vocabulary "
        f"has no token for {names}. Do without them, or use another model."
    )
