"""BERT's tokenizer: each word becomes its longest known prefix, then `##` continuations."""

import re
from collections.abc import Sequence
from typing import Any

from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom_tokenizer_kit import (
    Component,
    TokenTable,
    TokenType,
    WordTokenizer,
    blaming_file,
    raw_bytes,
)

CONTINUATION_PREFIX = "##"
GGUF_WORD_START = "▁"
LONGEST_WORD = 100
BERT_PRE_TOKENIZERS: list[Component] = [{"type": "BertPreTokenizer"}]
_PLAIN_ASCII = re.compile(r"[ -~\t\n\r]{0,8192}")
_NEVER_SPLIT = (r"[^\W_]", r"[\U0001f400-\U0001f64f]")  # letters and digits; common emoji
_ASCII_WORD = re.compile(r"[0-9A-Za-z]+|\S")


class WordPieceTokenizer(WordTokenizer):
    cuts_to_compare = 0

    def __init__(
        self,
        table: TokenTable,
        normalizers: Sequence[Component],
        pre_tokenizers: Sequence[Component],
        longest_word: int = LONGEST_WORD,
    ):
        from tokenizers.models import WordPiece

        super().__init__(table, normalizers, pre_tokenizers)
        self.adds_leading_space = True
        self._unknown = table.token_id("unknown")
        if self._unknown is None:
            raise ModelFileError(f"{table.source} has no unknown token, which WordPiece needs.")
        kinds = [component["type"] for component in normalizers]
        self._is_bert = kinds == ["BertNormalizer"] and self.pre_tokenizers == BERT_PRE_TOKENIZERS
        unknown_piece = " "  # no word holds a space, so none matches it
        with blaming_file(table.source):
            self._model = WordPiece(
                table.encodable_ids() | {unknown_piece: self._unknown},
                unk_token=unknown_piece,
                max_input_chars_per_word=longest_word,
            )
        self._longest_word = longest_word
        self.tokens_in_doubt = max(self.tokens_in_doubt, 2 * longest_word)

    def shorten_runs(self, text: str) -> str:
        """A word that is too long is one unknown token, however long it is."""
        text = super().shorten_runs(text)
        if self.pre_tokenizers == BERT_PRE_TOKENIZERS and len(text) > self._longest_word:
            for each in _NEVER_SPLIT:
                too_long = f"(?<!{each})({each}{{{self._longest_word + 1}}}){each}+"
                text = re.sub(too_long, r"\1", text)
        return text

    def encode_plain(self, text: str, *, leading_space: bool) -> list[int]:
        # A fast path: the library tracks offsets, which takes 5% of a small encoder's time.
        if self._is_bert and not self.has_normalized_markers and _PLAIN_ASCII.fullmatch(text):
            cased = text.lower() if self.normalizers[0]["lowercase"] else text
            return self.encode_words(_ASCII_WORD.findall(cased))
        return super().encode_plain(text, leading_space=leading_space)

    def encode_word(self, word: str) -> list[int]:
        ids = [token.id for token in self._model.tokenize(word)]
        if ids == [self._unknown]:
            self.warn_unencodable(word, dropped=False)
        return ids

    def piece_bytes(self, piece: str, token: int) -> bytes:
        return raw_bytes(_mark_word_start(piece, " "))

    def added_bytes(self, piece: str) -> bytes:
        return raw_bytes(" " + piece)

    def gguf_metadata(self) -> dict[str, Any]:
        is_standard = self._is_bert and all(
            self.normalizers[0].get(setting) is True
            for setting in ("clean_text", "handle_chinese_chars")
        )
        if not is_standard:
            components = [*self.normalizers, *self.pre_tokenizers]
            raise UnsupportedModel(
                f"GGUF cannot describe how {self.table.source} prepares text, so the file "
                f"would tokenize differently: {components!r:.400}."
            )
        tokens = list(self.table.tokens)
        for token in self.table.of_type(TokenType.NORMAL):
            tokens[token] = _mark_word_start(tokens[token], GGUF_WORD_START)
        return super().gguf_metadata() | {"tokenizer.ggml.tokens": tokens}


def _mark_word_start(piece: str, mark: str) -> str:
    continues = piece.startswith(CONTINUATION_PREFIX) and piece != CONTINUATION_PREFIX
    return piece.removeprefix(CONTINUATION_PREFIX) if continues else mark + piece
