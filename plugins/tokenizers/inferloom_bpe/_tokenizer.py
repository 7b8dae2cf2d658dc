"""BPE over the bytes of each word, or over its characters as in Jina's Chinese model."""

from collections.abc import Sequence
from typing import Any

from inferloom.errors import UnsupportedModel
from inferloom_bpe import _merges
from inferloom_tokenizer_kit import KEY, Step, TokenTable, WordTokenizer, list_merges, raw_bytes


class BytePairTokenizer(WordTokenizer):
    """Without a list of merges in the table, the ids serve as ranks."""

    def __init__(
        self,
        table: TokenTable,
        normalizers: Sequence[Step],
        splitters: Sequence[Step],
        *,
        whole_words: bool = False,
        unknown: int | None = None,
    ):
        super().__init__(table, normalizers, splitters)
        self.splits_at_spaces = "pre" in table.config  # true of all that have a name
        self._whole_words = whole_words
        self._unknown = unknown
        self._byte_level = any(step["type"] == "ByteLevel" for step in splitters)
        self._ids = table.spellable()
        self._rank = (
            _merges.rank_by_merges(table.strings("merges"))
            if "merges" in table.config
            else _merges.rank_by_ids(self._ids)
        )

    def encode_word(self, word: str) -> list[int]:
        ids = self._ids
        if self._whole_words and word in ids:
            return [ids[word]]
        symbols = [symbol for symbol in word if symbol in ids]
        if len(symbols) < len(word):
            text = self.piece_bytes(word, 0).decode(errors="replace")
            self.warn_unspellable(text, dropped=self._unknown is None)
            if self._unknown is not None:
                symbols = list(word)
        tokens: list[int | None] = []
        for part in _merges.merge(symbols, self._rank):
            # Merges can reach the spelling of a control token, which must stay text.
            tokens += [ids[part]] if part in ids else [ids.get(s, self._unknown) for s in part]
        return [token for token in tokens if token is not None]

    def piece_bytes(self, piece: str, token: int) -> bytes:
        return _merges.to_bytes(piece) if self._byte_level else raw_bytes(piece)

    def gguf_metadata(self) -> dict[str, Any]:
        metadata = super().gguf_metadata()
        understood = {"NFC"} if self._byte_level else {"NFC", "Lowercase"}
        normalizers = {step["type"] for step in self.normalizers}
        if KEY + "pre" not in metadata or not normalizers <= understood:
            steps = [*self.normalizers, *self.splitters]
            raise UnsupportedModel(
                f"GGUF has no name for the way that {self.table.source} splits text, so the file "
                f"would tokenize differently: {steps!r:.400}. If one of its names is right after "
                f"all, give it with --override-kv {KEY}pre=str:NAME."
            )
        if KEY + "merges" not in metadata:
            metadata[KEY + "merges"] = list(map(" ".join, list_merges(self._ids)))
        return metadata
