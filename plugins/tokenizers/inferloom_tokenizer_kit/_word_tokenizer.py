"""Tokenizers that normalize a text, split it into words and encode each word on its own."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from inferloom.tokenizer import Marker, Markers, Word, check_text
from inferloom_tokenizer_kit import _chunking
from inferloom_tokenizer_kit._components import Component
from inferloom_tokenizer_kit._errors import blaming_file
from inferloom_tokenizer_kit._table import TokenTable
from inferloom_tokenizer_kit._table_tokenizer import TableTokenizer

_CACHED_WORDS = 1 << 15
_LONGEST_CACHED_WORD = 64
_SPACE_BETWEEN_LETTERS = re.compile(" (?<=[a-zа-я] )(?=[a-zа-я])")
_SPACE_BEFORE_WORD = re.compile(" [^ ]")
_DROP_SPACES = ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")
_SPACES = r"[ \t-\r\x85\xa0\u2000-\u200a\u2028\u2029\u3000]"
_SPACE_RUN = re.compile(f"({_SPACES}){_SPACES}{{8,}}")


class WordTokenizer(TableTokenizer):
    """The `tokenizers` library finds the words; a subclass writes `encode_word`."""

    normalizers: list[Component]
    pre_tokenizers: list[Component]

    splits_at_spaces: bool
    """Whether a space between two letters always starts a word, so a long text can be cut there."""

    has_normalized_markers: bool
    """Whether some added tokens are looked for only after the text is normalized."""

    def __init__(
        self,
        table: TokenTable,
        normalizers: Sequence[Component],
        pre_tokenizers: Sequence[Component],
    ):
        super().__init__(table)
        self.normalizers, self.pre_tokenizers = list(normalizers), list(pre_tokenizers)
        pipeline = _build_pipeline(table.source, self.normalizers, self.pre_tokenizers)
        self._normalizer, self._pre_tokenizer = pipeline.normalizer, pipeline.pre_tokenizer
        self._cache: dict[str, list[int]] = {}
        self.splits_at_spaces = any(map(_splits_at_spaces, pre_tokenizers[:1]))
        self._drops_spaces = any(first["type"] in _DROP_SPACES for first in pre_tokenizers[:1])

        # A normalizer always prepends its space; a pre-tokenizer only if the text lacks one.
        self._always_prepends = any(component["type"] == "Prepend" for component in normalizers)
        schemes = {_prepend_scheme(component) for component in pre_tokenizers} - {"never"}
        self._prepends = self.adds_leading_space = self._always_prepends or bool(schemes)
        self.adds_space_after_markers = "first" not in schemes

        normalized = list(filter(self._is_matched_after_normalizing, super().list_markers()))
        self.has_normalized_markers = bool(normalized)
        self._normalized_markers = Markers(
            attrs.evolve(marker, text=self._normalizer.normalize_str(marker.text))
            for marker in normalized
        )

    def encode_word(self, word: str) -> list[int]:
        raise NotImplementedError

    def shorten_runs(self, text: str) -> str:
        """Given a long normalized text, one with the same ids that is less work to split."""
        return _SPACE_RUN.sub(r"\1", text) if self._drops_spaces else text

    def list_markers(self) -> list[Marker]:
        return [
            marker
            for marker in super().list_markers()
            if not self._is_matched_after_normalizing(marker)
        ]

    def encode_plain(self, text: str, *, leading_space: bool) -> list[int]:
        if self.normalizers:
            normalize = self._normalizer.normalize_str
            text = _chunking.normalize_in_chunks(text, normalize, self.normalizers)
        ids: list[int] = []
        for part in self._normalized_markers.cut(text):
            if isinstance(part, int):
                ids.append(part)
            else:
                ids += self.encode_words(self._words(part, leading_space))
            leading_space = self.adds_space_after_markers
        return ids

    def words(self, text: str) -> Iterator[Word]:
        if not self.splits_at_spaces:
            yield from super().words(text)
            return
        for start, end, part in self.markers.spans(check_text(text)):
            if isinstance(part, int):
                yield Word(start, end, [part])
            else:
                yield from (Word(start + a, start + b, ids) for a, b, ids in self._aligned(part))

    def _aligned(self, text: str) -> Iterator[Word]:
        """The library keeps track of where each normalized character came from."""
        from tokenizers import PreTokenizedString

        def at_markers(index: int, whole: Any) -> list[Any]:
            spans = self._normalized_markers.spans(whole.normalized)
            return [whole[start:end] for start, end, _ in spans]

        runs = PreTokenizedString(text)
        runs.normalize(self._normalizer.normalize)
        runs.split(at_markers)
        splits = runs.get_splits()
        # A run reaches up to the next, since its own span leaves out accents that were composed.
        edges = [0, *(span[0] for _, span, _ in splits[1:]), len(text)]
        for (normalized, *_), start, end in zip(splits, edges, edges[1:], strict=False):
            first = next(self._normalized_markers.cut(normalized), None)
            if isinstance(first, int):
                yield Word(start, end, [first])
                continue
            words = PreTokenizedString(text[start:end])
            words.normalize(self._normalizer.normalize)
            self._pre_tokenizer.pre_tokenize(words)
            for word, (low, high), _ in words.get_splits():
                yield Word(start + low, start + high, self.encode_words([word]))

    def encode_words(self, words: Iterable[str]) -> list[int]:
        """`encode_word` for each, through a cache."""
        ids: list[int] = []
        cache = self._cache
        for word in words:
            ids += cache.get(word) or self._encode_new_word(word)
        return ids

    def _words(self, text: str, leading_space: bool) -> Iterator[str]:
        if len(text) > _chunking.CHUNK_CHARACTERS:
            words = self._words_of_long(text)
        else:
            words = (word for word, _ in self._pre_tokenizer.pre_tokenize_str(text))
        # The library always adds the leading space, so take it off where it is not wanted.
        prepended = self._always_prepends or (self._prepends and text[0] not in " ▁")
        if prepended and not leading_space and (first := next(words, "")[1:]):
            yield first
        yield from words

    def _words_of_long(self, text: str) -> Iterator[str]:
        split = self._pre_tokenizer.pre_tokenize_str
        if not self.splits_at_spaces:
            yield from (word for word, _ in split(self.shorten_runs(text)))
            return
        byte_level = any(component["type"] == "ByteLevel" for component in self.pre_tokenizers)
        gap = _SPACE_BEFORE_WORD if self._drops_spaces else _SPACE_BETWEEN_LETTERS
        for chunk in _chunking.chunks(text, gap):
            yield from _chunking.split_words(self.shorten_runs(chunk), split, byte_level=byte_level)

    def _encode_new_word(self, word: str) -> list[int]:
        ids = self.encode_word(word)
        if len(word) <= _LONGEST_CACHED_WORD:
            if len(self._cache) >= _CACHED_WORDS:
                self._cache.clear()
            self._cache[word] = ids
        return ids

    def _is_matched_after_normalizing(self, marker: Marker) -> bool:
        return marker.normalized and not marker.control and bool(self.normalizers)


def _splits_at_spaces(component: Component) -> bool:
    if component["type"] == "Metaspace":
        return bool(component.get("split", True))
    return component["type"] in _DROP_SPACES


def _prepend_scheme(component: Component) -> str:
    if component["type"] not in ("Metaspace", "ByteLevel") or not component.get(
        "add_prefix_space", True
    ):
        return "never"
    return str(component.get("prepend_scheme", "always"))


def _build_pipeline(
    source: str, normalizers: list[Component], pre_tokenizers: list[Component]
) -> Any:
    import tokenizers

    definition = {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
        "model": {"type": "WordLevel", "vocab": {}, "unk_token": ""},
    }
    with blaming_file(source):
        return tokenizers.Tokenizer.from_str(json.dumps(definition))
