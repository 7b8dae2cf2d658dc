"""BERT's tokenizer: each word becomes its longest known prefix, then `##` continuations."""

import re
from collections.abc import Sequence
from typing import Any

import attrs

from inferloom import Vocabulary
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom_files import read_text
from inferloom_tokenizer_kit import (
    KEY,
    Step,
    TokenizerFiles,
    TokenTable,
    TokenType,
    WordTokenizer,
    build_tokenizer,
    building,
    raw_bytes,
)

_CONTINUES = "##"
_GGUF_WORD_START = "▁"
_LONGEST_WORD = 100
_SPLITTERS: list[Step] = [{"type": "BertPreTokenizer"}]
_PLAIN_ASCII = re.compile(r"[ -~\t\n\r]{0,8192}")
_ASCII_WORD = re.compile(r"[0-9A-Za-z]+|\S")
_FRAMING = dict.fromkeys(("add_bos_token", "add_eos_token", "add_sep_token"), True)
_NAMES = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}


class WordPieceTokenizer(WordTokenizer):
    def __init__(
        self,
        table: TokenTable,
        normalizers: Sequence[Step],
        splitters: Sequence[Step],
        longest_word: int = _LONGEST_WORD,
    ):
        from tokenizers.models import WordPiece

        super().__init__(table, normalizers, splitters)
        self.adds_leading_space = True
        self._unknown = table.token("unknown")
        if self._unknown is None:
            raise ModelFileError(f"{table.source} has no unknown token, which WordPiece needs.")
        self._is_plain_bert = (
            [step["type"] for step in normalizers] == ["BertNormalizer"]
            and self.splitters == _SPLITTERS
            and not self.has_normalized_markers
        )
        unspellable = " "  # no word holds a space
        with building(table.source):
            self._model = WordPiece(
                table.spellable() | {unspellable: self._unknown},
                unk_token=unspellable,
                max_input_chars_per_word=longest_word,
            )

    def encode_plain(self, text: str, *, leading: bool) -> list[int]:
        # The library tracks every character's place, which took 5% of a small encoder's time.
        if self._is_plain_bert and _PLAIN_ASCII.fullmatch(text):
            cased = text.lower() if self.normalizers[0]["lowercase"] else text
            return self.encode_words(_ASCII_WORD.findall(cased))
        return super().encode_plain(text, leading=leading)

    def encode_word(self, word: str) -> list[int]:
        ids = [token.id for token in self._model.tokenize(word)]
        if ids == [self._unknown]:
            self.warn_unspellable(word, dropped=False)
        return ids

    def piece_bytes(self, piece: str, token: int) -> bytes:
        return raw_bytes(_mark_word_start(piece, " "))

    def added_bytes(self, piece: str) -> bytes:
        return raw_bytes(" " + piece)

    def gguf_metadata(self) -> dict[str, Any]:
        match self.normalizers:
            case [{"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}] if (
                self.splitters == _SPLITTERS
            ):
                pass
            case _:
                raise UnsupportedModel(
                    f"GGUF cannot describe how {self.table.source} prepares text, so the file "
                    f"would tokenize differently: {[*self.normalizers, *self.splitters]!r:.400}."
                )
        tokens = list(self.table.tokens)
        for token in self.table.of_type(TokenType.NORMAL):
            tokens[token] = _mark_word_start(tokens[token], _GGUF_WORD_START)
        return super().gguf_metadata() | {KEY + "tokens": tokens}


def load(vocabulary: Vocabulary) -> WordPieceTokenizer | None:
    return build_tokenizer(vocabulary, from_gguf=_from_gguf, from_files=_from_files)


def _from_gguf(table: TokenTable) -> WordPieceTokenizer | None:
    if table.config.get("model") != "bert":
        return None
    usual = {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102, "mask": 103}
    if (opening := table.token("cls")) is not None:
        usual["bos"] = opening
    size = len(table.tokens)
    table = table.with_defaults(**{f"{role}_token_id": t for role, t in usual.items() if t < size})
    tokens = [
        _from_gguf_spelling(piece, kind)
        for piece, kind in zip(table.tokens, table.types.tolist(), strict=True)
    ]
    changes = {"tokens": tokens, "eos_token_id": table.token("seperator"), **_FRAMING}
    table = attrs.evolve(table.with_values(**changes), has_segments=True)
    return WordPieceTokenizer(table, [_normalizer(table, {})], _SPLITTERS)


def _from_gguf_spelling(piece: str, kind: int) -> str:
    if piece.startswith(_GGUF_WORD_START):
        return piece[1:]
    in_brackets = len(piece) > 2 and piece[0] + piece[-1] == "[]"  # early files keep all those
    return piece if in_brackets or kind != TokenType.NORMAL else _CONTINUES + piece


def _mark_word_start(piece: str, mark: str) -> str:
    continues = piece.startswith(_CONTINUES) and piece != _CONTINUES
    return piece.removeprefix(_CONTINUES) if continues else mark + piece


def _from_files(files: TokenizerFiles) -> WordPieceTokenizer | None:
    if files.model_type != "WordPiece" and not files.path.name.endswith("vocab.txt"):
        return None
    model = files.definition.get("model") or {"vocab": _read_lines(files)}
    if model.get("continuing_subword_prefix", _CONTINUES) != _CONTINUES:
        raise UnsupportedModel(f"{files.path} marks continuations by another prefix than '##'.")
    normalizers = files.steps("normalizer") if files.definition else [{"type": "BertNormalizer"}]
    is_bert = [step["type"] for step in normalizers] == ["BertNormalizer"]
    stated = _stated_normalizer(files, normalizers[0]) if is_bert else {}
    keys = {"model": "bert", **_FRAMING}
    keys |= {f"normalizer.{name}": stated.get(name) for name in ("lowercase", "strip_accents")}
    names = _NAMES | {"unk_token": model.get("unk_token", _NAMES["unk_token"])}
    table = files.table(model["vocab"], keys=keys, names=names)
    if not files.steps("post_processor"):
        table = _framed_as_bert(table)
    return WordPieceTokenizer(
        table,
        [_normalizer(table, stated)] if is_bert else files.lowercasing + normalizers,
        files.steps("pre_tokenizer") if files.definition else _SPLITTERS,
        model.get("max_input_chars_per_word", _LONGEST_WORD),
    )


def _read_lines(files: TokenizerFiles) -> list[str]:
    return read_text(files.path, ModelFileError).rstrip("\n").split("\n")


def _framed_as_bert(table: TokenTable) -> TokenTable:
    opening, closing = table.named_tokens.get("cls_token"), table.token("seperator")
    if opening not in table.tokens or closing is None:
        raise ModelFileError(f"{table.source} is no BERT vocabulary: it lacks [CLS] or [SEP].")
    table = table.with_defaults(bos_token_id=table.tokens.index(opening), eos_token_id=closing)
    return attrs.evolve(table, has_segments=True)


def _stated_normalizer(files: TokenizerFiles, step: Step) -> Step:
    """As in transformers, tokenizer_config.json has the last word over tokenizer.json."""
    settings = files.settings
    lowercase = bool(settings.get("do_lower_case", step.get("lowercase", True)))
    strip_accents = settings.get("strip_accents", step.get("strip_accents"))
    splits_chinese = settings.get("tokenize_chinese_chars", step.get("handle_chinese_chars", True))
    return {
        **step,
        "lowercase": lowercase or bool(files.lowercasing),
        "strip_accents": lowercase if strip_accents is None else bool(strip_accents),
        "handle_chinese_chars": bool(splits_chinese),
    }


def _normalizer(table: TokenTable, stated: Step) -> Step:
    lowercase = table.flag("normalizer.lowercase", True)
    return {
        **{"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True},
        **stated,
        "lowercase": lowercase,
        "strip_accents": table.flag("normalizer.strip_accents", lowercase),
    }
