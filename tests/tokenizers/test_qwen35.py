"""Qwen3.5's split and end tokens. Its own vocabulary cannot be had, so Qwen2's stands in."""

import json

import pytest

import inferloom
from support import llama_cpp
from support.vocabularies import KEY, cases_beside, write_json

pytestmark = pytest.mark.reference


def test_llama_cpps_cases_pass():
    path = llama_cpp.source() / "models" / "ggml-vocab-qwen35.gguf"
    cases, tokenizer = cases_beside(path), inferloom.load_tokenizer(path)

    assert len(cases) > 40
    for text, ids in cases:
        assert tokenizer.encode(text, add_special=False) == ids, text


@pytest.mark.parametrize("has_tokenizer_json", [True, False])
def test_a_folder_keeps_marks_in_their_words_and_ends_at_both_tokens(has_tokenizer_json, tmp_path):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen3_5Tokenizer

    text = "ab\u0301 b"  # the accent's bytes are spelt "Ìģ"
    merges = [("Ì", "ģ"), ("b", "Ìģ")]
    pieces = [*sorted(ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>", "<|im_end|>"]
    ids = {piece: token for token, piece in enumerate(pieces)}
    reference = Qwen3_5Tokenizer(vocab=ids, merges=merges, eos_token="<|im_end|>")
    reference.save_pretrained(tmp_path)
    text_config = {"eos_token_id": ids["<|endoftext|>"]}
    write_json(tmp_path, config={"model_type": "qwen3_5", "text_config": text_config})
    if not has_tokenizer_json:
        (tmp_path / "tokenizer.json").unlink()
        (tmp_path / "vocab.json").write_text(json.dumps(ids))
        (tmp_path / "merges.txt").write_text("\n".join(map(" ".join, merges)), encoding="utf-8")

    tokenizer = inferloom.load_tokenizer(tmp_path)

    assert ids["bÌģ"] in reference.encode(text)
    assert tokenizer.encode(text) == reference.encode(text)
    assert tokenizer.gguf_metadata()[KEY + "pre"] == "qwen35"
    assert tokenizer.end_tokens == {ids["<|endoftext|>"], ids["<|im_end|>"]}
