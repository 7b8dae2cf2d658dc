"""Building a SentencePiece tokenizer from each kind of file."""

import base64
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from inferloom import Vocabulary
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom.tokenizer import Marker, Tokenizer
from inferloom_files import MAX_TEXT_BYTES, MappedFile
from inferloom_sentencepiece import _marian, _proto
from inferloom_sentencepiece._pieces import SPACE, with_byte_types
from inferloom_sentencepiece._pipeline import PipelineTokenizer, metaspace
from inferloom_sentencepiece._processor import SentencePieceTokenizer
from inferloom_tokenizer_kit import (
    MAX_TOKENS,
    Component,
    TokenizerFiles,
    TokenTable,
    TokenType,
    build_tokenizer,
    derive_merges,
)

_GGUF_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {
        **{"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
        **{"add_bos_token": True, "add_space_prefix": True},
    },
    "t5": {"eos_token_id": 1, "add_eos_token": True},
}
_T5 = ("t5", "mt5", "umt5")
_XLM_ROBERTA = "xlmroberta"
_NUMBERED_IN_CODE = ("mbart", "mbart50", "nllb", "m2m100", "m2m_100")
_FAMILY_OF_FILE = {"spiece.model": "t5", "sentencepiece.bpe.model": _XLM_ROBERTA}
_NAMES = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
_GEMMA_NAMES = _NAMES | {"bos_token": "<bos>", "eos_token": "<eos>"}


def load(vocabulary: Vocabulary) -> Tokenizer | None:
    return build_tokenizer(vocabulary, from_gguf=_from_gguf, from_files=_from_files)


def _from_files(files: TokenizerFiles) -> Tokenizer | None:
    if files.tokenizer_json:
        return _from_tokenizer_json(files)
    if files.path.name == _marian.SOURCE_FILE:
        return _marian.from_files(files)
    if files.family in _NUMBERED_IN_CODE:
        raise UnsupportedModel(
            f"{files.source} has no tokenizer.json, without which its tokens' ids are unknown. "
            "For mBART and NLLB, saving the tokenizer with transformers writes one."
        )
    model = _read_model(files)
    return None if model is None else _from_model(files, model)


def _from_gguf(table: TokenTable) -> Tokenizer | None:
    if table.config.get("model") == _marian.MODEL:
        return _marian.MarianTokenizer(table)
    defaults = _GGUF_DEFAULTS.get(table.config.text("model", ""))
    if defaults is None:
        return None
    # An unknown token that is typed as such may have another id than the usual one.
    if typed := table.of_type(TokenType.UNKNOWN):
        table = table.with_defaults(unknown_token_id=typed[0])
    table = with_byte_types(table.with_defaults(**defaults))
    table = attrs.evolve(table, markers=_phi3_markers(table))
    return SentencePieceTokenizer(table, splits_at_added_tokens=True)


def _phi3_markers(table: TokenTable) -> dict[int, Marker]:
    """Phi-3's markers strip the spaces after them. GGUF cannot say so: go by its tokens."""
    special = {table.tokens[t]: t for t in table.of_type(TokenType.CONTROL, TokenType.ADDED)}
    if {"<|assistant|>", "<|placeholder1|>"} <= special.keys():
        return {
            token: Marker(text=text, token=token, strips_right=True)
            for text, token in special.items()
            if text not in ("<unk>", "<s>", "<|endoftext|>")
        }
    return {}


def _family(files: TokenizerFiles) -> str:
    family = files.family or _FAMILY_OF_FILE.get(files.path.name, "")
    return "t5" if family in _T5 else family


def _family_settings(files: TokenizerFiles) -> tuple[dict[str, Any], dict[str, str]]:
    """The GGUF keys and token names that transformers' class for the tokenizer assumes."""
    if _family(files) == "t5":
        return {"add_bos_token": False, "add_eos_token": True}, {"bos_token": ""}
    if _family(files) == _XLM_ROBERTA:
        flags = dict.fromkeys(("add_bos_token", "add_eos_token", "add_sep_token"), True)
        return flags, {"sep_token": "</s>", "mask_token": "<mask>"}
    return {"add_bos_token": not files.tokenizer_json, "add_eos_token": False}, {}


def _from_tokenizer_json(files: TokenizerFiles) -> Tokenizer | None:
    model = files.tokenizer_json["model"]
    normalizers, pre_tokenizers = files.components("normalizer"), files.components("pre_tokenizer")
    marks_spaces = any(SPACE in component.values() for component in normalizers + pre_tokenizers)
    if files.model_type not in ("Unigram", "BPE") or not marks_spaces:
        return None
    keys, names = _family_settings(files)
    if files.model_type == "BPE":
        for setting in ("continuing_subword_prefix", "end_of_word_suffix"):
            if model.get(setting):
                raise UnsupportedModel(f"{files.path} sets {setting}, which is not supported.")
        tokens, keys["model"], unknown = model["vocab"], "llama", model.get("unk_token")
    else:
        tokens, keys["model"] = [piece for piece, _ in model["vocab"]], "t5"
        unknown = tokens[model["unk_id"]]
    usual = _GEMMA_NAMES if "<bos>" in tokens else _NAMES  # Gemma's "<s>" is an HTML tag
    table = files.make_table(tokens, keys=keys, names=usual | names | {"unk_token": unknown})
    return _pipeline(files, table, normalizers, pre_tokenizers, model)


def _pipeline(
    files: TokenizerFiles,
    table: TokenTable,
    normalizers: list[Component],
    pre_tokenizers: list[Component],
    model: Mapping[str, Any],
) -> Tokenizer:
    """For some tokenizer classes, transformers replaces the file's components. Do the same."""
    maps = [component for component in normalizers if component["type"] == "Precompiled"]
    if _family(files) in ("t5", _XLM_ROBERTA, "mbart") and maps:
        normalizers = maps
        pre_tokenizers = [{"type": "WhitespaceSplit"}, metaspace("always", split=True)]
    elif _is_rebuilt_as_llama(files):
        scheme = "always" if files.settings.get("legacy") else "first"
        adds_space = files.settings.get("add_prefix_space") is not False
        normalizers = []
        pre_tokenizers = [metaspace(scheme if adds_space else "never", split=False)]
    if files.is_overridden("add_space_prefix"):
        scheme = "always" if table.flag("add_space_prefix") else "never"
        normalizers = [component for component in normalizers if component["type"] != "Prepend"]
        splits = [each.get("split", True) for each in pre_tokenizers if each["type"] == "Metaspace"]
        pre_tokenizers = [each for each in pre_tokenizers if each["type"] != "Metaspace"]
        pre_tokenizers.append(metaspace(scheme, split=any(splits)))
    types = table.types.copy()
    if (unknown := table.token_id("unknown")) is not None:
        types[unknown] = TokenType.UNKNOWN
    table = with_byte_types(table.with_values(token_type=types))
    return PipelineTokenizer(table, files.extra_normalizers + normalizers, pre_tokenizers, model)


def _is_rebuilt_as_llama(files: TokenizerFiles) -> bool:
    model_type = files.read_json("config.json").get("model_type")
    return files.family == "llama" and model_type not in ("phi3", "mistral")


def _read_model(files: TokenizerFiles) -> _proto.Model | None:
    file = MappedFile(files.path)
    data = file.stream.read(min(file.size, MAX_TEXT_BYTES))
    if data[0:1] + data[2:3] != b"\n\n":  # the tags of the first piece and of its text
        return None
    try:
        return _proto.parse(data)
    except ValueError as error:
        raise ModelFileError(
            f"{files.path} is an incomplete or damaged SentencePiece model: {error}. "
            "Fetch it again."
        ) from None


def _from_model(files: TokenizerFiles, model: _proto.Model) -> Tokenizer:
    if model.algorithm not in (_proto.UNIGRAM, _proto.BPE) or model.space_as_suffix:
        raise UnsupportedModel(
            f"{files.path} is a SentencePiece model of an unsupported kind: only BPE and Unigram "
            "that put the space before a word are."
        )
    model = _with_family_tokens(files, model)
    keys, names = _family_settings(files)
    keys["model"] = "llama" if model.algorithm == _proto.BPE else "t5"
    keys["add_bos_token"] &= model.names["bos_token"] in model.pieces
    table = files.make_table(model.pieces, keys=keys, names=model.names | names, types=model.types)

    is_rebuilt = _family(files) in ("t5", _XLM_ROBERTA) and model.character_map and files.family
    if model.algorithm == _proto.UNIGRAM and is_rebuilt:
        stored = base64.b64encode(model.character_map).decode()
        maps: list[Component] = [{"type": "Precompiled", "precompiled_charsmap": stored}]
        scored_pieces = list(zip(model.pieces, model.scores, strict=True))
        unigram = {"vocab": scored_pieces, "unk_id": model.types.index(TokenType.UNKNOWN)}
        return _pipeline(files, table, maps, [], unigram)
    if model.algorithm == _proto.BPE and _is_rebuilt_as_llama(files):
        ids = {piece: token for token, piece in enumerate(model.pieces)}
        bpe = {"vocab": ids, "merges": derive_merges(ids), "byte_fallback": True, "fuse_unk": True}
        return _pipeline(files, table, [], [], bpe | {"unk_token": model.names["unk_token"]})
    if files.extra_normalizers:
        raise UnsupportedModel(f"{files.source} asks for lower case, which needs a tokenizer.json.")
    table = table.with_defaults(
        scores=np.pad(
            np.array(model.scores, np.float32), (0, len(table.tokens) - len(model.scores))
        ),
        precompiled_charsmap=np.frombuffer(model.character_map, np.uint8)
        if model.character_map
        else None,
        add_space_prefix=model.adds_prefix,
        remove_extra_whitespaces=model.removes_spaces,
    )
    return SentencePieceTokenizer(table, splits_at_added_tokens=bool(table.markers))


def _with_family_tokens(files: TokenizerFiles, model: _proto.Model) -> _proto.Model:
    """Add the tokens that the model's publisher adds in code."""
    entries = list(zip(model.pieces, model.scores, model.types, strict=True))

    def control(*pieces: str) -> list[tuple[str, float, int]]:
        return [(piece, 0.0, TokenType.CONTROL) for piece in pieces]

    if _family(files) == _XLM_ROBERTA:
        entries = [*control("<s>", "<pad>", "</s>"), entries[0], *entries[3:], *control("<mask>")]
    elif files.family in _T5 and not any("<extra_id_0>" in piece for piece in model.pieces):
        count = min(files.settings.get("extra_ids", 100), MAX_TOKENS)
        entries += control(*(f"<extra_id_{number}>" for number in reversed(range(count))))
    pieces, scores, types = map(list, zip(*entries, strict=True))
    return attrs.evolve(model, pieces=pieces, scores=scores, types=types)
