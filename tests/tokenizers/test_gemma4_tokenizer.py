"""Gemma 4's real vocabulary, from llama.cpp's GGUF and from a folder rebuilt out of it."""

import pytest
from hypothesis import given

import inferloom
from inferloom.chat import ChatTemplate
from support import llama_cpp
from support.vocabularies import KEY, cases_beside, from_metadata, texts

pytestmark = pytest.mark.reference

VISIBLE = '<|channel>a<channel|><|tool_call>call:f{x:<|"|>b<|"|>}<tool_call|>'
ENDS = {1, 50, 106}


@pytest.fixture(scope="module")
def path():
    return llama_cpp.source() / "models" / "ggml-vocab-gemma-4.gguf"


@pytest.fixture(scope="module")
def published(path):
    return inferloom.load_tokenizer(path)


@pytest.fixture(scope="module")
def reference(published):
    from transformers import GemmaTokenizer

    keys = published.gguf_metadata()
    pieces, types = keys[KEY + "tokens"], keys[KEY + "token_type"]
    special = [piece for piece, kind in zip(pieces, types, strict=True) if kind in (3, 4)]
    return GemmaTokenizer(
        vocab={piece: token for token, piece in enumerate(pieces)},
        merges=[tuple(merge.split(" ")) for merge in keys[KEY + "merges"]],
        extra_special_tokens=special,
    )


def test_the_gguf_passes_the_published_cases(published, path):
    cases = cases_beside(path)

    assert len(cases) > 40
    for text, expected in cases:
        assert published.encode(text) == [2, *expected], text
        assert published.decode(expected) == text


@given(texts("\n" * 33, " " * 33, "> </", "</s>", "<td>"))
def test_the_gguf_agrees_with_transformers(published, reference, text):
    expected = reference.encode(text, add_special_tokens=False)
    assert published.encode(text, add_special=False, parse_special=True) == expected


def test_turns_and_calls_end_an_answer_and_only_thoughts_and_calls_are_shown(published):
    assert published.end_tokens == ENDS
    assert published.decode(published.encode(f"<|turn>{VISIBLE}", parse_special=True)) == VISIBLE
    assert not {105, *ENDS} & set(published.encode("<|turn><turn|><|tool_response><eos>"))


def test_a_folder_and_its_export_are_the_gguf(published, reference, path, tmp_path):
    reference.save_pretrained(tmp_path)
    folder = inferloom.load_tokenizer(tmp_path)
    exported, expected = folder.gguf_metadata(), published.gguf_metadata()

    for key in ("model", "tokens", "merges", "add_bos_token", "add_space_prefix", "bos_token_id"):
        assert exported[KEY + key] == expected[KEY + key], key
    assert folder.control_tokens == published.control_tokens
    assert folder.end_tokens == ENDS
    for text, tokens in cases_beside(path):
        assert folder.encode(text) == [2, *tokens], text


def test_a_long_text_agrees_with_transformers(published, reference):
    text = "ab" * 3000 + " " * 5000 + "我想" * 1500 + "\n" * 3000 + "<b> </b>" * 300

    assert published.encode(text)[1:] == reference.encode(text, add_special_tokens=False)


def test_the_published_template_gives_transformers_prompt(published, reference):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi\n\n!"}]
    source = published.chat_template
    expected = reference.apply_chat_template(
        messages, chat_template=source, add_generation_prompt=True, return_dict=False
    )

    assert ChatTemplate(source, published).encode(messages) == expected
    assert expected.count(2) == 1


def test_an_early_file_gets_its_bos_with_a_warning(caplog):
    keys = {"model": "gemma4", "tokens": ["<bos>", "a", "aa"], "merges": ["a a"]}
    keys |= {"bos_token_id": 0, "add_bos_token": False}

    assert from_metadata({KEY + k: v for k, v in keys.items()}).encode("aaa") == [0, 2, 1]
    assert "It is added" in caplog.text
