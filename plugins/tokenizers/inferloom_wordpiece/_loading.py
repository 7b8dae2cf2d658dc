"""Building a WordPiece tokenizer from each kind of file."""

import attrs

from inferloom import Vocabulary
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom_files import read_text
from inferloom_tokenizer_kit import (
    MAX_TOKENS,
    Component,
    TokenizerFiles,
    TokenTable,
    TokenType,
    build_tokenizer,
)
from inferloom_wordpiece._tokenizer import (
    BERT_PRE_TOKENIZERS,
    CONTINUATION_PREFIX,
    GGUF_WORD_START,
    LONGEST_WORD,
    WordPieceTokenizer,
)

_SPECIAL_TOKEN_FLAGS = dict.fromkeys(("add_bos_token", "add_eos_token", "add_sep_token"), True)
_NAMES = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}


def load(vocabulary: Vocabulary) -> WordPieceTokenizer | None:
    return build_tokenizer(vocabulary, from_gguf=_from_gguf, from_files=_from_files)


def _from_gguf(table: TokenTable) -> WordPieceTokenizer | None:
    if table.config.get("model") != "bert":
        return None
    usual = {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102, "mask": 103}
    if (opening := table.token_id("cls")) is not None:
        usual["bos"] = opening
    size = len(table.tokens)
    table = table.with_defaults(**{f"{role}_token_id": t for role, t in usual.items() if t < size})
    tokens = [
        _from_gguf_piece(piece, kind)
        for piece, kind in zip(table.tokens, table.types.tolist(), strict=True)
    ]
    changes = {
        "tokens": tokens,
        "eos_token_id": table.token_id("seperator"),
        **_SPECIAL_TOKEN_FLAGS,
    }
    table = attrs.evolve(table.with_values(**changes), has_segments=True)
    return WordPieceTokenizer(table, [_normalizer(table, {})], BERT_PRE_TOKENIZERS)


def _from_gguf_piece(piece: str, kind: int) -> str:
    if piece.startswith(GGUF_WORD_START):
        return piece[1:]
    # Early files type special tokens such as [CLS] as normal ones.
    in_brackets = len(piece) > 2 and piece[0] + piece[-1] == "[]"
    return piece if in_brackets or kind != TokenType.NORMAL else CONTINUATION_PREFIX + piece


def _from_files(files: TokenizerFiles) -> WordPieceTokenizer | None:
    if files.model_type != "WordPiece" and not files.path.name.endswith("vocab.txt"):
        return None
    model = files.tokenizer_json.get("model") or {"vocab": _read_lines(files)}
    if model.get("continuing_subword_prefix", CONTINUATION_PREFIX) != CONTINUATION_PREFIX:
        raise UnsupportedModel(f"{files.path} marks continuations by another prefix than '##'.")
    normalizers = (
        files.components("normalizer") if files.tokenizer_json else [{"type": "BertNormalizer"}]
    )
    is_bert = [component["type"] for component in normalizers] == ["BertNormalizer"]
    stated = _stated_normalizer(files, normalizers[0]) if is_bert else {}
    keys = {"model": "bert", **_SPECIAL_TOKEN_FLAGS}
    keys |= {f"normalizer.{name}": stated.get(name) for name in ("lowercase", "strip_accents")}
    names = _NAMES | {"unk_token": model.get("unk_token", _NAMES["unk_token"])}
    table = files.make_table(model["vocab"], keys=keys, names=names)
    if not files.components("post_processor"):
        table = _with_cls_and_sep(table)
    return WordPieceTokenizer(
        table,
        [_normalizer(table, stated)] if is_bert else files.extra_normalizers + normalizers,
        files.components("pre_tokenizer") if files.tokenizer_json else BERT_PRE_TOKENIZERS,
        model.get("max_input_chars_per_word", LONGEST_WORD),
    )


def _read_lines(files: TokenizerFiles) -> list[str]:
    text = read_text(files.path, ModelFileError).rstrip("\n")
    if text.count("\n") >= MAX_TOKENS:
        raise ModelFileError(f"{files.path} has more tokens than the limit of {MAX_TOKENS:,}.")
    return text.split("\n")


def _with_cls_and_sep(table: TokenTable) -> TokenTable:
    opening, closing = table.named_tokens.get("cls_token"), table.token_id("seperator")
    if opening not in table.tokens or closing is None:
        raise ModelFileError(f"{table.source} is no BERT vocabulary: it lacks [CLS] or [SEP].")
    table = table.with_defaults(bos_token_id=table.tokens.index(opening), eos_token_id=closing)
    return attrs.evolve(table, has_segments=True)


def _stated_normalizer(files: TokenizerFiles, component: Component) -> Component:
    """As in transformers, tokenizer_config.json overrides tokenizer.json."""
    settings = files.settings
    lowercase = bool(settings.get("do_lower_case", component.get("lowercase", True)))
    strip_accents = settings.get("strip_accents", component.get("strip_accents"))
    splits_chinese = settings.get(
        "tokenize_chinese_chars", component.get("handle_chinese_chars", True)
    )
    return {
        **component,
        "lowercase": lowercase or bool(files.extra_normalizers),
        "strip_accents": lowercase if strip_accents is None else bool(strip_accents),
        "handle_chinese_chars": bool(splits_chinese),
    }


def _normalizer(table: TokenTable, stated: Component) -> Component:
    lowercase = table.flag("normalizer.lowercase", True)
    return {
        **{"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True},
        **stated,
        "lowercase": lowercase,
        "strip_accents": table.flag("normalizer.strip_accents", lowercase),
    }
