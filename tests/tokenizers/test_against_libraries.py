"""The libraries that made the vocabularies, as references."""

import base64
import functools
import re
import string

import pytest
import sentencepiece
import tiktoken
from hypothesis import given
from hypothesis import strategies as st

import inferloom
import tokenizers
from support import assets
from support.vocabularies import from_metadata, llama2_model, published, texts, trained_model
from tokenizers import pre_tokenizers


def metas_pattern(family):
    code = assets.meta_vocabulary(family).with_suffix(".py").read_text()
    return re.search(r'(?:pat_str|O200K_PATTERN) = r"+(.*?)"+  #', code)[1]


@functools.cache
def metas_encoder(family):
    path = assets.meta_vocabulary(family)
    ranks = dict(line.split() for line in path.read_text().splitlines())
    pattern = metas_pattern(family)
    ranks = {base64.b64decode(token): int(rank) for token, rank in ranks.items()}
    return tiktoken.Encoding(family, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


@functools.cache
def llama2():
    return sentencepiece.SentencePieceProcessor(model_proto=llama2_model())


@pytest.mark.parametrize("family", ["llama3", "llama4"])
@given(text=texts("<|begin_of_text|>"))
def test_tiktoken_file_gives_tiktokens_ids(family, text):
    assert published(family).encode(text, add_special=False) == metas_encoder(family).encode(text)


@pytest.mark.parametrize(("family", "pre"), [("llama3", "llama-bpe"), ("llama4", "llama4")])
def test_metas_expression_in_tokenizer_json_is_exported_by_name(family, pre, tmp_path):
    split = pre_tokenizers.Split(tokenizers.Regex(metas_pattern(family)), "isolated")
    made = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [], ignore_merges=True))
    made.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    made.save(str(tmp_path / "tokenizer.json"))

    assert inferloom.load_tokenizer(tmp_path).gguf_metadata()["tokenizer.ggml.pre"] == pre


def test_every_token_has_tiktokens_bytes():
    reference, tokenizer = metas_encoder("llama3"), published("llama3")

    spelled = [tokenizer.token_bytes(token) for token in range(len(tokenizer))]

    assert spelled == reference.decode_tokens_bytes(range(128_000)) + [b""] * 256


@given(text=texts("<s>", "</s>", "<unk>", "<0x41>", "▁"))
def test_llama_gguf_gives_sentencepieces_ids(text):
    assert published("llama-spm").encode(text) == llama2().encode(text, add_bos=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "unigram"},
        {"model_type": "unigram", "byte_fallback": True, "user_defined_symbols": ["<2de>"]},
        {"model_type": "bpe", "add_dummy_prefix": False, "user_defined_symbols": ["<2de>"]},
        {"model_type": "bpe", "normalization_rule_name": "identity", "byte_fallback": True},
    ],
)
def test_model_file_gives_sentencepieces_ids(settings, tmp_path):
    (tmp_path / "own.model").write_bytes(trained_model(**settings))
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "own.model"))
    tokenizer = inferloom.load_tokenizer(tmp_path / "own.model")

    @given(text=texts("<2de>", "</s>"))
    def check(text):
        assert tokenizer.encode(text, add_special=False) == reference.encode(text)

    check()


@pytest.mark.parametrize("lowercase", [True, False])
@pytest.mark.parametrize("added", [[], ["a_b c"]])
def test_wordpiece_splits_ascii_as_the_library_does(lowercase, added, tmp_path):
    pieces = [start + each for start in ("", "##") for each in string.printable.strip()]
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]
    ids = {name: token for token, name in enumerate(names)}
    reference = tokenizers.BertWordPieceTokenizer(ids, lowercase=lowercase)
    reference.add_tokens(added)
    reference.save(str(tmp_path / "tokenizer.json"))
    tokenizer = inferloom.load_tokenizer(tmp_path)

    @given(text=st.text(st.characters(codec="ascii")) | st.text(string.printable))
    def check(text):
        assert tokenizer.encode(text) == reference.encode(text).ids

    check()
    for text in [*(f"aB{chr(code)}cD" for code in range(128)), "x A_b c y"]:
        assert tokenizer.encode(text) == reference.encode(text).ids


def test_madlad_like_model_keeps_its_spaces_and_its_own_ids(tmp_path):
    model = trained_model(
        **{"unk_id": 0, "bos_id": 1, "eos_id": 2, "remove_extra_whitespaces": False},
        normalization_rule_name="identity",
    )
    (tmp_path / "spiece.model").write_bytes(model)
    reference = sentencepiece.SentencePieceProcessor(model_proto=model)
    tokenizer = inferloom.load_tokenizer(tmp_path)
    metadata = dict(tokenizer.gguf_metadata())
    del metadata["tokenizer.ggml.unknown_token_id"]  # as in the published GGUF
    text = "I  love 🍕 "

    expected = reference.encode(text, add_eos=True)

    assert expected[-1] == 2 and 0 in expected
    assert tokenizer.encode(text) == from_metadata(metadata).encode(text) == expected


@pytest.mark.parametrize("character", ["q", " ", "\n"])
def test_very_long_runs_give_the_references_ids(character):
    text = character * 200_000

    assert published("llama3").encode(text, add_special=False) == metas_encoder("llama3").encode(
        text
    )
    assert published("llama-spm").encode(text, add_special=False) == llama2().encode(text)
