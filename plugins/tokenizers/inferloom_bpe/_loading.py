"""Building a BPE tokenizer from each kind of file."""

import logging
from typing import Any

import attrs

from inferloom import Vocabulary
from inferloom.errors import ModelFileError, UnsupportedModel, suggest
from inferloom.tokenizer import Marker
from inferloom_bpe import _gemma4, _merges, _tiktoken
from inferloom_bpe._pre_tokenizers import (
    HOW_TO_NAME,
    PRE_TOKENIZERS,
    PreTokenizer,
    byte_level,
    gguf_name,
)
from inferloom_bpe._tokenizer import BytePairTokenizer
from inferloom_files import read_text
from inferloom_tokenizer_kit import (
    Component,
    TokenizerFiles,
    TokenTable,
    TokenType,
    build_tokenizer,
)

_NORMALIZER_KEYS = {"NFC": "normalizer.nfc", "Lowercase": "normalizer.lowercase"}
_GPT2_NAMES = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_ROBERTA_NAMES = {
    **{"bos_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"},
    **{"unk_token": "<unk>", "pad_token": "<pad>", "mask_token": "<mask>"},
}
_ROBERTA_KEYS = dict.fromkeys(("add_bos_token", "add_eos_token", "add_sep_token"), True)

_log = logging.getLogger("inferloom.tokenizer")


def load(vocabulary: Vocabulary) -> BytePairTokenizer | None:
    return build_tokenizer(vocabulary, from_gguf=_from_gguf, from_files=_from_files)


def _from_files(files: TokenizerFiles) -> BytePairTokenizer | None:
    if files.tokenizer_json:
        return _from_tokenizer_json(files)
    if files.path.name.endswith("vocab.json"):
        return _from_vocab_and_merges(files)
    return _from_tiktoken(files) if _tiktoken.is_tiktoken(files.path) else None


def _from_gguf(table: TokenTable) -> BytePairTokenizer | None:
    model = table.config.get("model")
    if model == _gemma4.MODEL:
        return _gemma4.from_gguf(table)
    if model not in ("gpt2", "whitespace"):
        return None
    if "merges" not in table.config:
        raise table.invalid("merges", "given for a BPE vocabulary")
    if model == "whitespace":
        table = table.with_defaults(pre="whitespace")
        return BytePairTokenizer(table, _gguf_normalizers(table), [{"type": "Whitespace"}])
    if not table.config.get("pre"):
        _log.warning(
            "%s does not name its pre-tokenizer, so 'default' is used, which may split text "
            "differently from the model's own. Name it with %s.",
            table.source,
            HOW_TO_NAME,
        )
        table = table.with_values(pre="default")
    if table.config.text("pre") == "modern-bert":  # one [SEP] parts a pair, whatever the file says
        table = table.with_values(add_sep_token=False)
    if table.config.text("pre").startswith("jina-v2") and "<mask>" in table.tokens:
        mask = Marker(text="<mask>", token=table.tokens.index("<mask>"), strips_left=True)
        table = attrs.evolve(table, markers={mask.token: mask})
    return _with_named_pre_tokenizer(table)


def _with_named_pre_tokenizer(table: TokenTable, *, whole_words: bool = False) -> BytePairTokenizer:
    pre_tokenizer = _named_pre_tokenizer(table)
    return BytePairTokenizer(
        table.with_defaults(
            add_bos_token=pre_tokenizer.adds_bos and table.token_id("bos") is not None
        ),
        _gguf_normalizers(table),
        pre_tokenizer.components(),
        whole_words=whole_words or pre_tokenizer.whole_words,
    )


def _named_pre_tokenizer(table: TokenTable) -> PreTokenizer:
    name = table.config.text("pre")
    if name not in PRE_TOKENIZERS:
        raise UnsupportedModel(
            f"{table.source} names the unknown pre-tokenizer {name!r}."
            f"{suggest(name, PRE_TOKENIZERS)} If one of these splits text the same way, choose it "
            f"with {HOW_TO_NAME}: {', '.join(sorted(PRE_TOKENIZERS))}."
        )
    return PRE_TOKENIZERS[name]


def _gguf_normalizers(table: TokenTable) -> list[Component]:
    return [{"type": kind} for kind, key in _NORMALIZER_KEYS.items() if table.flag(key)]


def _from_tokenizer_json(files: TokenizerFiles) -> BytePairTokenizer | None:
    model = files.tokenizer_json["model"]
    pre_tokenizers = files.components("pre_tokenizer")
    kinds = [component["type"] for component in pre_tokenizers]
    if files.model_type == "BPE" and _gemma4.is_in(files):
        return _gemma4.from_files(files)
    if files.model_type != "BPE" or not ("ByteLevel" in kinds or kinds == ["Whitespace"]):
        return None
    for setting in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(setting):
            raise UnsupportedModel(f"{files.path} is a BPE with a {setting}, which is unsupported.")
    return _from_parts(files, model, files.components("normalizer"), pre_tokenizers)


def _from_vocab_and_merges(files: TokenizerFiles) -> BytePairTokenizer:
    path = files.path.with_name(files.path.name.removesuffix("vocab.json") + "merges.txt")
    lines = [line.strip(" ") for line in read_text(path, ModelFileError).split("\n")]
    merges = [line for line in lines if line and not line.startswith("#version")]
    if wrong := next((merge for merge in merges if merge.count(" ") != 1), None):
        raise ModelFileError(f"{path} must have two tokens on each line, not {wrong!r:.60}.")
    model = {"vocab": files.read_json(files.path.name), "merges": merges}
    if files.family.startswith("qwen"):
        split = PRE_TOKENIZERS["qwen35" if files.family.startswith("qwen3_5") else "qwen2"]
        return _from_parts(files, model, [{"type": "NFC"}], split.components())
    adds_space = bool(files.settings.get("add_prefix_space"))
    return _from_parts(files, model, [], [byte_level(use_regex=True, add_prefix_space=adds_space)])


def _from_parts(
    files: TokenizerFiles,
    model: dict[str, Any],
    normalizers: list[Component],
    pre_tokenizers: list[Component],
) -> BytePairTokenizer:
    normalizers = files.extra_normalizers + normalizers
    whole_words = bool(model.get("ignore_merges"))
    keys: dict[str, Any] = {"model": "gpt2", "pre": gguf_name(pre_tokenizers, whole_words)}
    if pre_tokenizers == [{"type": "Whitespace"}]:
        keys = {"model": "whitespace", "pre": "whitespace"}
    keys["merges"] = _merges.joined(model["merges"])
    keys |= {
        _NORMALIZER_KEYS[s["type"]]: True for s in normalizers if s["type"] in _NORMALIZER_KEYS
    }
    if files.family in ("roberta", "bart"):
        table = files.make_table(model["vocab"], keys=keys | _ROBERTA_KEYS, names=_ROBERTA_NAMES)
    else:
        table = files.make_table(model["vocab"], keys=keys, names=_GPT2_NAMES)
    if files.is_overridden("pre"):
        return _with_named_pre_tokenizer(table)
    unknown = model["vocab"].get(model.get("unk_token"))
    return BytePairTokenizer(
        table, normalizers, pre_tokenizers, whole_words=whole_words, unknown=unknown
    )


def _from_tiktoken(files: TokenizerFiles) -> BytePairTokenizer:
    ranks = _tiktoken.read_ranks(files.path)
    family = _tiktoken.identify(ranks)
    if family is None:
        if not files.is_overridden("pre"):
            raise UnsupportedModel(
                f"{files.path} is a tiktoken file of {len(ranks):,} tokens that is neither "
                f"Llama 3's nor Llama 4's, and such a file does not say how to split text. "
                f"Name its pre-tokenizer with {HOW_TO_NAME}."
            )
        return _with_named_pre_tokenizer(
            files.make_table(ranks, keys={"model": "gpt2"}), whole_words=True
        )
    types = [TokenType.NORMAL] * len(ranks) + [TokenType.CONTROL] * len(family.specials)
    table = files.make_table(
        ranks | {text: token for token, text in enumerate(family.specials, len(ranks))},
        keys={"model": "gpt2", "pre": family.pre_tokenizer, "add_bos_token": True},
        names={"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"},
        types=types,
    )
    return _with_named_pre_tokenizer(table, whole_words=True)
