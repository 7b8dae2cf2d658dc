"""Entities from a token classifier. A word takes the label of its first token."""

import itertools
import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from inferloom._engine.task import Work
from inferloom._graph.planning import CLASSES
from inferloom._jobs.classifying import HEAD_OPTIONS, label_scores
from inferloom._jobs.setup import Setup
from inferloom._jobs.single_pass import TOO_LONG, SinglePass
from inferloom._options.option import resolve
from inferloom.arrays import Floats
from inferloom.errors import InvalidInput
from inferloom.results import Entity
from inferloom.tokenizer import Tokenizer, Word

_OUTSIDE = "O"
_PLACE_AND_KIND = re.compile(r"(?:([BIESLU])-)?(.*)", re.DOTALL)
_OPENS, _CLOSES = ("B", "S", "U"), ("E", "L", "S", "U")


class _Tagged(NamedTuple):
    word: Word
    label: str
    score: float


class Tagger:
    """Makes tasks for any number of texts under one set of options."""

    def __init__(self, setup: Setup, **given: Any):
        setup.require("tag")
        assert setup.classifier is not None
        options = resolve(HEAD_OPTIONS, given)
        self._setup, self._head = setup, setup.classifier
        self._truncate, self._adapter = options["truncate"], setup.adapter(options["adapter"])

    def task(self, text: str) -> SinglePass[list[Entity]]:
        if not isinstance(text, str):
            raise InvalidInput(f"Entities are spans of a text, so give one, not {text!r:.80}.")
        setup, tokenizer = self._setup, self._setup.tokenizer
        words = self._words(text)
        own = (token for word in words for token in word.tokens)
        tokens = [*tokenizer.prefix_tokens, *own, *tokenizer.suffix_tokens]
        setup.check_fits(len(tokens), TOO_LONG)
        work = Work(routine=CLASSES, tokens=setup.ids(tokens or [0]), wanted_from=0)
        return SinglePass(self._adapter.on(work), lambda rows: self._entities(text, words, rows))

    def _words(self, text: str) -> list[Word]:
        setup, tokenizer = self._setup, self._setup.tokenizer
        if not self._truncate:
            setup.refuse_far_too_long(text)
        words = (part for word in tokenizer.words(text) for part in _peeled(word, text, tokenizer))
        room = setup.info.context - len(tokenizer.prefix_tokens + tokenizer.suffix_tokens)
        kept = []
        for word in words:
            room -= len(word.tokens)
            if self._truncate and room < 0:
                break
            kept.append(word)
        return kept

    def _entities(self, text: str, words: list[Word], rows: Floats) -> list[Entity]:
        lengths = (len(word.tokens) for word in words)
        firsts = itertools.accumulate(lengths, initial=len(self._setup.tokenizer.prefix_tokens))
        scores = label_scores(self._head, rows)
        tagged = (
            _Tagged(word, self._head.labels[scores[at].argmax()], float(scores[at].max()))
            for word, at in zip(words, firsts, strict=False)
            if word.tokens and text[word.start : word.end].strip()
        )
        return [_entity(text, kind, run) for kind, run in _runs(tagged) if kind != _OUTSIDE]


def _peeled(word: Word, text: str, tokenizer: Tokenizer) -> Iterator[Word]:
    """SentencePiece ends words only at spaces, but the comma of "Paris," is no part of a name."""
    start, end, tokens = word
    peeled = []
    while len(tokens) > 1:
        mark = tokenizer.token_bytes(tokens[-1]).decode(errors="replace")
        if not mark or any(map(str.isalnum, mark)) or not text.endswith(mark, start + 1, end):
            break
        peeled.append(Word(end - len(mark), end, tokens[-1:]))
        end, tokens = end - len(mark), tokens[:-1]
    yield Word(start, end, tokens)
    yield from reversed(peeled)


def _runs(words: Iterable[_Tagged]) -> list[tuple[str, list[_Tagged]]]:
    """Group words by labels such as B-PER and I-PER. One without a prefix goes on a run."""
    runs: list[tuple[str, list[_Tagged]]] = []
    open_kind = None
    for word in words:
        match = _PLACE_AND_KIND.fullmatch(word.label)
        assert match is not None
        place, kind = match.groups()
        if kind != open_kind or place in _OPENS:
            runs.append((kind, []))
        runs[-1][1].append(word)
        open_kind = None if place in _CLOSES else kind
    return runs


def _entity(text: str, kind: str, run: list[_Tagged]) -> Entity:
    start, end = run[0].word.start, run[-1].word.end
    while end < len(text) and unicodedata.combining(text[end]):
        end += 1
    spelled = text[start:end].lstrip()
    start, spelled = end - len(spelled), spelled.rstrip()
    score = statistics.fmean(word.score for word in run)
    return Entity(label=kind, start=start, end=start + len(spelled), text=spelled, score=score)
