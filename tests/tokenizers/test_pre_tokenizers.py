"""GGUF's names for pre-tokenizers, against llama.cpp's source and its program."""

import functools
import json
import re

import attrs
import pytest

import inferloom
import tokenizers
from inferloom_bpe._pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from support import llama_cpp
from support.tiny_models import tiny_llama, write_gguf
from support.vocabularies import KEY, from_metadata, write_json

pytestmark = pytest.mark.reference

TEXT = (
    "I'LL pay 1234567 for camelCase's HTTPServer2024, won't I?\n\n  a.b(c) /d/\n/ $x+=`y`;\r\n"
    "Vie\u0323\u0302t \u0301! \u0939\u093f\u0928\u094d\u0926\u0940 "
    "我想在apple工作 ひらがなカタ 한국 ½ 🚀  \t end"
)


@functools.cache
def in_the_source():
    """Each name in llama.cpp's source, with the pre-tokenizer that it stands for there."""
    code = (llama_cpp.source() / "src" / "llama-vocab.cpp").read_text(encoding="utf-8")
    code = re.sub(r"(?m)^\s*//.*\n", "", code)
    expressions = {}
    for cases, body in re.findall(
        r"((?:\s*(?:case \w+|default):)+)\s*regex_exprs = (.*?)};", code, re.S
    ):
        literals = re.findall(r'"(?:[^"\\]|\\.)*"', body)
        for case in re.findall(r"(\w+):", cases):
            expressions[case.upper().removeprefix("LLAMA_VOCAB_PRE_TYPE_")] = literals
    found = {}
    for names, body in re.findall(r'((?:tokenizer_pre == "[^"]+"[\s|]*)+)\) {([^}]*)', code):
        literals = expressions[re.search(r"PRE_TYPE_(\w+)", body)[1]]
        pre_tokenizer = PreTokenizer(
            tuple(json.loads(literal) for literal in literals),
            whole_words="ignore_merges = true" in body,
            adds_bos="add_bos = true" in body,
        )
        found |= dict.fromkeys(re.findall(r'"([^"]+)"', names), pre_tokenizer)
    return found


def words(pre_tokenizer):
    splits = [
        tokenizers.pre_tokenizers.Split(tokenizers.Regex(regex), "isolated")
        for regex in pre_tokenizer.expressions
    ]
    return tokenizers.pre_tokenizers.Sequence(splits).pre_tokenize_str(TEXT)


@functools.cache
def vocabulary():
    """Merges learnt from the unsplit text, so that any other split gives other ids."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=byte_level.alphabet(), max_token_length=5, show_progress=False
    )
    model.train_from_iterator([TEXT], trainer)
    learnt = json.loads(model.to_str())["model"]
    # No merge makes "Ġcamel" or "ĠcamelCase": only a look-up of the whole word finds them.
    tokens = [*sorted(learnt["vocab"], key=learnt["vocab"].get), "Ġcamel", "ĠcamelCase", "<s>"]
    return {
        KEY + "model": "gpt2",
        KEY + "tokens": tokens,
        KEY + "token_type": [1] * (len(tokens) - 1) + [3],
        KEY + "merges": [" ".join(pair) for pair in learnt["merges"]],
        KEY + "bos_token_id": len(tokens) - 1,
    }


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_a_name_means_what_it_does_in_llama_cpps_source(name):
    ours, theirs = PRE_TOKENIZERS[name], in_the_source()[name]

    assert words(ours) == words(theirs)
    assert (ours.whole_words, ours.adds_bos) == (theirs.whole_words, theirs.adds_bos)


def test_every_other_name_for_one_of_our_splits_is_known():
    ours = {in_the_source()[name].expressions for name in PRE_TOKENIZERS}
    aliases = {name for name, each in in_the_source().items() if each.expressions in ours}

    # llama.cpp also takes some zero-width characters out of the text for that one.
    assert aliases - set(PRE_TOKENIZERS) == {"nemotron-3.5-embed"}


# Packaged builds lag the source on the newest names, on glm4's whole words, and on combining marks
# in tekken and gpt-4o.
@pytest.mark.parametrize(
    "name", ["modern-bert", "lfm2", "chatglm-bpe", "megrez", "qwen35", "exaone", "deepseek-v3"]
)
def test_a_name_gives_llama_tokenizes_ids(name, tmp_path):
    model = tiny_llama()
    keys = vocabulary() | {KEY + "pre": name}
    path = write_gguf(attrs.evolve(model, metadata=model.metadata | keys), tmp_path / "model.gguf")

    done = llama_cpp.run("llama-tokenize", "-m", path, "-p", TEXT, "--ids", "--no-escape")

    assert from_metadata(keys).encode(TEXT) == json.loads(done.stdout)


@pytest.mark.parametrize("name", ["qwen35", "minicpm5", "deepseek-v3"])
def test_a_folder_with_the_makers_expressions_is_exported_by_name(name, tmp_path):
    theirs = in_the_source()[name]
    # llama.cpp spells out the makers' `(?i:`, which its engine lacks.
    spelt_out = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
    makers = [
        each.replace(spelt_out, "(?i:'s|'t|'re|'ve|'m|'ll|'d)") for each in theirs.expressions
    ]
    model = {"type": "BPE", "vocab": {"a": 0}, "merges": [], "ignore_merges": theirs.whole_words}
    sequence = {"type": "Sequence", "pretokenizers": PreTokenizer(tuple(makers)).components()}
    write_json(tmp_path, tokenizer={"model": model, "pre_tokenizer": sequence})

    assert inferloom.load_tokenizer(tmp_path).gguf_metadata()[KEY + "pre"] == name
