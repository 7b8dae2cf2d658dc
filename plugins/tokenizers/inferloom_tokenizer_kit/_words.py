"""Tokenizers that normalize a text, split it into words and encode each word on its own."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from inferloom.errors import InferloomError, ModelFileError
from inferloom.tokenizer import Marker, Markers
from inferloom_tokenizer_kit._table import TableTokenizer, TokenTable

Step = Mapping[str, Any]
"""A normalizer or a pre-tokenizer, as tokenizer.json writes it."""

_CACHED_WORDS = 1 << 15
_LONGEST_CACHED_WORD = 64
_STRETCH_CHARACTERS = 1 << 13
_SPACE_BETWEEN_LETTERS = re.compile("(?<=[a-zа-я]) (?=[a-zа-я])")


def flatten_steps(step: Step | None) -> list[Step]:
    """List a part of tokenizer.json with its `Sequence`s opened."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    (inner,) = (value for value in step.values() if isinstance(value, list))
    return [leaf for item in inner for leaf in flatten_steps(item)]


@contextlib.contextmanager
def building(source: str) -> Iterator[None]:
    """Name the file when a library refuses what it holds."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, InferloomError):
        raise
    except BaseException as error:  # a panic in Rust is not an Exception
        raise ModelFileError(f"The tokenizer of {source} is damaged: {error!s:.300}") from None


class WordTokenizer(TableTokenizer):
    """The `tokenizers` library finds the words; a subclass writes `encode_word`."""

    def __init__(self, table: TokenTable, normalizers: Sequence[Step], splitters: Sequence[Step]):
        super().__init__(table)
        self.normalizers, self.splitters = list(normalizers), list(splitters)
        pipeline = _build_pipeline(table.source, self.normalizers, self.splitters)
        self._normalizer, self._splitter = pipeline.normalizer, pipeline.pre_tokenizer
        self._cache: dict[str, list[int]] = {}
        self.splits_at_spaces = any(map(_splits_at_spaces, splitters[:1]))
        """Whether a space between two letters always starts a new word."""

        # A normalizer prepends its space to any text, a splitter only to text that has none.
        self._always_prepends = any(step["type"] == "Prepend" for step in normalizers)
        schemes = {_prepend_scheme(step) for step in splitters} - {"never"}
        self._prepends = self.adds_leading_space = self._always_prepends or bool(schemes)
        self.prefixes_after_markers = "first" not in schemes

        late = list(filter(self._is_found_late, super().listed_markers()))
        self.has_normalized_markers = bool(late)
        self._normalized_markers = Markers(
            attrs.evolve(marker, text=self._normalizer.normalize_str(marker.text))
            for marker in late
        )

    def encode_word(self, word: str) -> list[int]:
        raise NotImplementedError

    def listed_markers(self) -> list[Marker]:
        return [marker for marker in super().listed_markers() if not self._is_found_late(marker)]

    def encode_plain(self, text: str, *, leading: bool) -> list[int]:
        if self.normalizers:
            text = self._normalizer.normalize_str(text)
        ids: list[int] = []
        for part in self._normalized_markers.cut(text):
            if isinstance(part, int):
                ids.append(part)
            else:
                ids += self.encode_words(self._words(part, leading))
            leading = self.prefixes_after_markers
        return ids

    def encode_words(self, words: Iterable[str]) -> list[int]:
        ids: list[int] = []
        cache = self._cache
        for word in words:
            ids += cache.get(word) or self._encode_new_word(word)
        return ids

    def _words(self, text: str, leading: bool) -> Iterator[str]:
        stretches = _stretches(text) if self.splits_at_spaces else [text]
        words = (word for part in stretches for word, _ in self._splitter.pre_tokenize_str(part))
        prepended = self._always_prepends or (self._prepends and text[0] not in " ▁")
        if prepended and not leading and (first := next(words, "")[1:]):
            yield first
        yield from words

    def _encode_new_word(self, word: str) -> list[int]:
        ids = self.encode_word(word)
        if len(word) <= _LONGEST_CACHED_WORD:
            if len(self._cache) >= _CACHED_WORDS:
                self._cache.clear()
            self._cache[word] = ids
        return ids

    def _is_found_late(self, marker: Marker) -> bool:
        return marker.normalized and not marker.control and bool(self.normalizers)


def _splits_at_spaces(step: Step) -> bool:
    if step["type"] == "Metaspace":
        return bool(step.get("split", True))
    return step["type"] in ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")


def _stretches(text: str) -> Iterator[str]:
    """The library needs some 150 bytes for each character that it is given at once."""
    start = 0
    while gap := _SPACE_BETWEEN_LETTERS.search(text, start + _STRETCH_CHARACTERS):
        yield text[start : gap.start()]
        start = gap.start()
    yield text[start:]


def _prepend_scheme(step: Step) -> str:
    if step["type"] not in ("Metaspace", "ByteLevel") or not step.get("add_prefix_space", True):
        return "never"
    return str(step.get("prepend_scheme", "always"))


def _build_pipeline(source: str, normalizers: list[Step], splitters: list[Step]) -> Any:
    import tokenizers

    definition = {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": {"type": "WordLevel", "vocab": {}, "unk_token": ""},
    }
    with building(source):
        return tokenizers.Tokenizer.from_str(json.dumps(definition))
