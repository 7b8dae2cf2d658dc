"""Keys, settings files and overrides, sound and damaged."""

import base64
import copy
import json
import pickle

import numpy as np
import pytest

import inferloom
from inferloom.errors import InvalidInput, ModelFileError, UnsupportedModel
from support import assets
from support.tiny_models import BOS, EOS, TURN_END, byte_vocabulary
from support.vocabularies import (
    KEY,
    copy_files,
    from_keys,
    from_metadata,
    hub_files,
    llama2_model,
    published,
    published_file,
    write_json,
)

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "Hello", "hello", "é", "e", "##s"]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}


def bytes_with(**keys):
    return from_metadata(byte_vocabulary() | {KEY + key: value for key, value in keys.items()})


def write_bpe(folder, **parts):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]}
    tokens = [{"id": token, "content": f"<{token}>", "special": True} for token in (3, 4, 5, 7)]
    definition = {"model": model, "pre_tokenizer": BYTE_LEVEL, "added_tokens": tokens}
    return write_json(folder, tokenizer=definition | parts)


def test_unknown_pre_tokenizer_is_an_error_that_says_how_to_override_it():
    with pytest.raises(UnsupportedModel, match=rf"'no-such-splitter'.*overrides=.*{KEY}pre"):
        bytes_with(pre="no-such-splitter")


def test_missing_pre_tokenizer_is_one_warning_that_names_the_fallback(caplog):
    bytes_with(pre=None).encode("text")

    (record,) = caplog.records
    assert record.levelname == "WARNING" and "'default'" in record.getMessage()


@pytest.mark.parametrize(
    ("pre", "text", "words"),
    [
        ("qwen2", "I'LL pay 12", ["I", "'LL", " pay", " ", "1", "2"]),
        ("falcon", "a`b 12345", ["a", "`", "b", " ", "123", "45"]),
        ("default", "a+b 12345", ["a", "+", "b", " ", "123", "45"]),
        ("tekken", "HTTPServer's camelCase", ["HTTPServer", "'s", " camel", "Case"]),
        ("deepseek-llm", "ab 我想12  ", ["ab", " ", "我想", "12", "  "]),
    ],
)
def test_named_pre_tokenizer_cuts_where_its_expressions_say(pre, text, words):
    # With every part of the text a token, only the pre-tokenizer keeps it from becoming one.
    symbols = byte_vocabulary()[KEY + "tokens"][:256]
    spelled = "".join(symbols[byte] for byte in text.encode())
    spans = {spelled[a:b] for a in range(len(spelled)) for b in range(a + 2, len(spelled) + 1)}
    merges = [f"{span[:cut]} {span[cut:]}" for span in sorted(spans) for cut in range(1, len(span))]
    tokenizer = from_keys(model="gpt2", pre=pre, tokens=symbols + sorted(spans), merges=merges)

    assert [tokenizer.decode([token]) for token in tokenizer.encode(text)] == words


def test_overrides_reach_a_gguf_and_a_folder():
    overrides = {KEY + "pre": "smollm", KEY + "add_bos_token": True, "tokenizer.chat_template": "x"}
    for source in (published_file("gpt-2"), hub_files(assets.GPT2)):
        tokenizer = inferloom.load_tokenizer(source, overrides=overrides)

        assert (tokenizer.encode("12"), tokenizer.chat_template) == ([50256, 16, 17], "x")


def test_folder_gives_its_end_tokens_and_template_and_exports_them(tmp_path):
    write_json(
        write_bpe(tmp_path),
        special_tokens_map={"eos_token": {"content": "<3>"}},
        tokenizer_config={"chat_template": [{"name": "default", "template": "old"}]},
        config={"eos_token_id": 4},
        generation_config={"eos_token_id": [4, 5]},
        added_tokens={"word": 8},
    )
    assert inferloom.load_tokenizer(tmp_path).chat_template == "old"
    (tmp_path / "chat_template.jinja").write_text("new")
    loaded = inferloom.load_tokenizer(tmp_path)

    for tokenizer in (loaded, from_metadata(loaded.gguf_metadata())):
        assert (tokenizer.end_tokens, tokenizer.chat_template) == ({3, 4, 5}, "new")
        assert tokenizer.control_tokens == {3, 4, 5, 6, 7}  # nothing has the id 6
        assert tokenizer.encode("abword") == [2, 8]


def test_end_tokens_that_gguf_has_no_key_left_for_are_warned_of(tmp_path, caplog):
    settings = {"special_tokens_map": {"eos_token": "<3>"}}
    write_json(write_bpe(tmp_path), **settings, generation_config={"eos_token_id": [4, 5]})
    inferloom.load_tokenizer(tmp_path).gguf_metadata()
    assert not caplog.records

    write_json(tmp_path, generation_config={"eos_token_id": [4, 5, 7]})
    inferloom.load_tokenizer(tmp_path).gguf_metadata()

    (record,) = caplog.records
    assert record.levelname == "WARNING" and "will not stop at '<7>'" in record.getMessage()


@pytest.mark.parametrize("setting", ["continuing_subword_prefix", "end_of_word_suffix"])
@pytest.mark.parametrize("pre_tokenizer", [BYTE_LEVEL, {"type": "Metaspace", "replacement": "▁"}])
def test_a_bpe_that_marks_the_parts_of_words_is_refused(pre_tokenizer, setting, tmp_path):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"], setting: "@@"}

    with pytest.raises(UnsupportedModel, match=setting):
        inferloom.load_tokenizer(write_bpe(tmp_path, model=model, pre_tokenizer=pre_tokenizer))


def test_an_end_token_that_is_no_number_is_blamed_on_its_file(tmp_path):
    write_json(write_bpe(tmp_path), generation_config={"eos_token_id": ["4"]})

    with pytest.raises(ModelFileError, match=r"generation_config\.json: 'eos_token_id' must be"):
        inferloom.load_tokenizer(tmp_path)


def test_chat_markers_that_a_file_types_as_text_become_control_tokens():
    types = np.ones(TURN_END + 2, np.int32)
    types[TURN_END - 1] = 4
    tokenizer = bytes_with(token_type=types)

    assert tokenizer.encode("<|im_start|><|im_end|></s>") == list(b"<|im_start|><|im_end|></s>")
    assert tokenizer.end_tokens == {EOS, TURN_END}


def test_phi3s_markers_take_the_whitespace_after_them_in_a_gguf_too():
    tokens = ["<unk>", "<s>", "</s>", "▁", "\x1f", "<|assistant|>", "<|placeholder1|>"]
    tokenizer = from_keys(model="llama", tokens=tokens, token_type=[2, 3, 3, 1, 1, 3, 3])

    assert tokenizer.encode("<|assistant|> \n\x1f", parse_special=True) == [1, 5, 3, 4]


def test_merges_that_reach_a_control_token_leave_it_text():
    keys = {"tokens": ["a", "b", "ab"], "token_type": [1, 1, 3], "merges": ["a b"]}

    assert from_keys(model="gpt2", pre="llama-bpe", **keys).encode("ab") == [0, 1]


def test_split_that_gguf_has_no_name_for_loads_but_is_not_exported(tmp_path):
    split = {"type": "Split", "pattern": {"Regex": "a"}, "behavior": "Isolated", "invert": False}
    write_bpe(tmp_path, pre_tokenizer={"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL]})
    tokenizer = inferloom.load_tokenizer(tmp_path)

    assert tokenizer.encode("ab") == [0, 1]
    with pytest.raises(UnsupportedModel, match="GGUF has no name"):
        tokenizer.gguf_metadata()


def test_unknown_tiktoken_file_needs_its_pre_tokenizer_named(tmp_path):
    path = tmp_path / "own.tiktoken"
    tokens = [b"a", b"b", b"ab"]
    path.write_text("".join(f"{base64.b64encode(t).decode()} {n}\n" for n, t in enumerate(tokens)))

    with pytest.raises(UnsupportedModel, match="does not say how to split"):
        inferloom.load_tokenizer(path)
    assert inferloom.load_tokenizer(path, overrides={KEY + "pre": "qwen2"}).encode("aab") == [0, 2]


def test_sentence_transformers_lower_case_keeps_accents_and_survives_export(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS), encoding="utf-8")
    write_json(tmp_path, tokenizer_config={"do_lower_case": False})
    assert inferloom.load_tokenizer(tmp_path).encode("Hellos é") == [2, 4, 8, 6, 3]

    write_json(tmp_path, sentence_bert_config={"do_lower_case": True})
    loaded = inferloom.load_tokenizer(tmp_path)

    for tokenizer in (loaded, from_metadata(loaded.gguf_metadata())):
        assert tokenizer.encode("Hellos É") == [2, 5, 8, 6, 3]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_are_read_however_they_were_saved(encoding, tmp_path):
    (tmp_path / "vocab.txt").write_text("\r\n".join([*WORDS, "", ""]), encoding=encoding)

    tokenizer = inferloom.load_tokenizer(tmp_path / "vocab.txt")

    assert (len(tokenizer), tokenizer.encode("hellos")) == (len(WORDS), [2, 5, 8, 3])


@pytest.mark.parametrize(
    ("repository", "lacking", "fate"),
    [
        (assets.SMOLLM2, "\x04\x06", "is left out"),
        (assets.T5_SMALL, "{}", "becomes the unknown token"),
        (assets.MINILM, "🚀🐘", "becomes the unknown token"),
    ],
)
def test_text_that_cannot_be_spelled_warns_once(repository, lacking, fate, caplog):
    caplog.set_level("DEBUG", "inferloom.tokenizer")
    loaded = inferloom.load_tokenizer(hub_files(repository))
    for tokenizer in (loaded, from_metadata(loaded.gguf_metadata())):
        caplog.clear()
        for text in ("All of this can be spelled.", *lacking):
            tokenizer.encode(f"a\n{text}\nb")

        assert [record.levelname for record in caplog.records] == ["WARNING", "DEBUG"]
        for record, character in zip(caplog.records, lacking, strict=True):
            assert fate in record.getMessage() and repr(character) in record.getMessage()


@pytest.mark.parametrize("repository", [assets.SMOLLM2, assets.T5_SMALL, assets.MINILM])
def test_tokenizer_survives_pickling_and_is_shared_by_deep_copies(repository):
    overrides = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 1}
    tokenizer = inferloom.load_tokenizer(hub_files(repository), overrides=overrides)
    text = "Weaving 12 threads"

    again = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(tokenizer))))

    assert again.encode(text) == [1, *tokenizer.encode(text)[1:]]
    assert copy.deepcopy([tokenizer])[0] is tokenizer


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "bert-bge"])
def test_bad_text_and_ids_are_clear_errors(name):
    tokenizer = published(name)
    for encode in (tokenizer.encode, tokenizer.encode_continuation):
        with pytest.raises(InvalidInput, match=r"lone surrogate, U\+D83D, at index 2"):
            encode("ab\ud83d")
        with pytest.raises(InvalidInput, match="must be a str, not bytes"):
            encode(b"ab")
    for token in (-1, len(tokenizer)):
        with pytest.raises(InvalidInput, match=f"id {token} is out of range"):
            tokenizer.decode([token])
        with pytest.raises(InvalidInput, match=f"id {token} is out of range"):
            tokenizer.token_bytes(token)
    with pytest.raises(InvalidInput, match="whole number"):
        tokenizer.decode([1.0])
    assert tokenizer.decode(np.array([2000])) == tokenizer.decode([2000])


def test_control_tokens_are_shown_only_on_request():
    tokenizer = bytes_with()

    assert tokenizer.decode([BOS, 65, EOS]) == "A"
    assert tokenizer.decode([BOS, 65, EOS], show_special=True) == "<s>A</s>"


def test_sentencepiece_gguf_may_hold_pieces_that_the_library_refuses():
    tokens = ["<unk>", "<s>", "</s>", "a", "", "\0", "\udcff", "▁", "▁a", "a"]
    tokenizer = from_keys(model="llama", tokens=tokens)

    assert tokenizer.encode("a") == [1, 8]
    assert tokenizer.token_bytes(6) == b"\xff"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tokens", []),
        ("tokens", np.arange(5)),
        ("merges", None),
        ("token_type", [1, 1]),
        ("eos_token_id", -2),
        ("eos_token_id", "two"),
        ("add_bos_token", "yes"),
    ],
)
def test_wrong_gguf_key_is_named(key, value):
    with pytest.raises(ModelFileError, match=KEY + key):
        bytes_with(**{key: value})


def test_damaged_character_map_is_an_error():
    with pytest.raises(ModelFileError, match="damaged"):
        from_keys(model="t5", tokens=["<pad>", "</s>", "a"], precompiled_charsmap=b"\xff" * 64)


@pytest.mark.parametrize(
    "parts",
    [
        {"added_tokens": [{"id": 1 << 40, "content": "x"}]},
        {"added_tokens": [{"id": -1, "content": "x"}]},
        {"model": {"type": "BPE", "vocab": 7, "merges": []}},
        {"normalizer": {"type": "NoSuchStep"}},
        {"normalizer": []},
        {"post_processor": {"type": "TemplateProcessing"}},
    ],
    ids=json.dumps,
)
def test_damaged_tokenizer_json_is_named(parts, tmp_path):
    with pytest.raises(ModelFileError, match=tmp_path.name):
        inferloom.load_tokenizer(write_bpe(tmp_path, **parts))


def test_damaged_files_are_named(tmp_path):
    cases = {
        llama2_model()[:100_001]: "incomplete or damaged SentencePiece model",
        b"\n\x03\n\x01a": "incomplete or damaged SentencePiece model",  # cut after a whole piece
        b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n": "git lfs pull",
        b"IQ== 0\nIg== 1\nIw==\n": "line 3: expected a token in base64",
    }
    for content, message in cases.items():
        (tmp_path / "tokenizer.model").write_bytes(content)
        with pytest.raises(ModelFileError, match=message):
            inferloom.load_tokenizer(tmp_path)

    copy_files(hub_files(assets.GPT2), tmp_path, "vocab.json")
    with pytest.raises(ModelFileError, match=r"merges\.txt"):
        inferloom.load_tokenizer(tmp_path / "vocab.json")


@pytest.mark.parametrize(
    ("pieces", "ends"),
    [
        (["<|end|>", "<|return|>", "<|call|>"], ["</s>", "<|return|>", "<|call|>"]),
        (["<|end|>", "<|user|>", "<|system|>"], ["</s>", "<|end|>"]),
    ],
    ids=["gpt-oss", "phi-3"],
)
def test_the_end_of_a_message_ends_generation_except_in_gpt_oss(pieces, ends):
    tokens = byte_vocabulary()[KEY + "tokens"]
    tokens[TURN_END - 2 : TURN_END + 1] = pieces

    assert bytes_with(tokens=tokens).end_tokens == {tokens.index(piece) for piece in ends}
