"""BPE over the bytes of each word, or over its characters as in Jina's Chinese model."""

import functools
from collections.abc import Sequence
from typing import Any

from inferloom.errors import UnsupportedModel
from inferloom_bpe import _merges
from inferloom_bpe._pre_tokenizers import HOW_TO_NAME
from inferloom_tokenizer_kit import Component, TokenTable, WordTokenizer, derive_merges, raw_bytes


class BytePairTokenizer(WordTokenizer):
    """Without a list of merges in the table, the ids serve as ranks."""

    cuts_to_compare = 0

    def __init__(
        self,
        table: TokenTable,
        normalizers: Sequence[Component],
        pre_tokenizers: Sequence[Component],
        *,
        whole_words: bool = False,
        unknown: int | None = None,
    ):
        super().__init__(table, normalizers, pre_tokenizers)
        self.splits_at_spaces = "pre" in table.config  # all of GGUF's pre-tokenizers do
        self._whole_words = whole_words
        self._unknown = unknown
        self._byte_level = any(component["type"] == "ByteLevel" for component in pre_tokenizers)
        self._ids = table.encodable_ids()
        self._listed_merges = table.strings("merges") if "merges" in table.config else None

    @functools.cached_property
    def _rank(self) -> _merges.Rank:
        """Indexed on first use: token ids, and words that are tokens themselves, need no merge."""
        if self._listed_merges is None:
            return _merges.rank_by_ids(self._ids)
        return _merges.rank_by_merges(self._listed_merges)

    def encode_word(self, word: str) -> list[int]:
        ids = self._ids
        if self._whole_words and word in ids:
            return [ids[word]]
        if lacking := [symbol for symbol in set(word) if symbol not in ids]:
            text = self.piece_bytes(word[:200], 0).decode(errors="replace")
            self.warn_unencodable(text, dropped=self._unknown is None)
            if self._unknown is None:
                for symbol in lacking:
                    word = word.replace(symbol, "")
        tokens: list[int | None] = []
        for part in _merges.merge(word, self._rank):
            # If the merges produce a control token, fall back to characters: text must stay text.
            tokens += [ids[part]] if part in ids else [ids.get(s, self._unknown) for s in part]
        return [token for token in tokens if token is not None]

    def piece_bytes(self, piece: str, token: int) -> bytes:
        return _merges.to_bytes(piece) if self._byte_level else raw_bytes(piece)

    def gguf_metadata(self) -> dict[str, Any]:
        metadata = super().gguf_metadata()
        understood = {"NFC"} if self._byte_level else {"NFC", "Lowercase"}
        normalizers = {component["type"] for component in self.normalizers}
        if "tokenizer.ggml.pre" not in metadata or not normalizers <= understood:
            components = [*self.normalizers, *self.pre_tokenizers]
            raise UnsupportedModel(
                f"GGUF has no name for the way that {self.table.source} splits text, so the file "
                f"would tokenize differently: {components!r:.400}. If one of its names is right "
                f"after all, give it with {HOW_TO_NAME}."
            )
        if "tokenizer.ggml.merges" not in metadata:
            metadata["tokenizer.ggml.merges"] = list(map(" ".join, derive_merges(self._ids)))
        return metadata
