"""Folders beside transformers, and what they export to GGUF beside llama.cpp."""

import functools
import json

import attrs
import pytest
from hypothesis import given

import inferloom
from inferloom_gguf._writer import write_gguf
from support import assets, llama_cpp, tiny_models
from support.vocabularies import (
    BERT_CASED,
    KEY,
    ROBERTA,
    XLM_ROBERTA,
    copy_files,
    from_metadata,
    hub_files,
    llama2_model,
    published_cases,
    texts,
    trained_model,
    write_json,
)

pytestmark = pytest.mark.reference


def hub(repository, *only):
    def make(folder):
        source = hub_files(repository)
        return copy_files(source, folder, "config.json", *only) if only else source

    return make


def resaved(folder):
    """Add the tokenizer.json that transformers makes of a folder."""
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder


def edited(folder, **parts):
    definition = json.loads((folder / "tokenizer.json").read_text())
    return write_json(folder, tokenizer=definition | parts)


def added(content, special=True, **flags):
    off = dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word"), False)
    return {"content": content, "special": special, **off, **flags}


def llama2(folder, **settings):
    (folder / "tokenizer.model").write_bytes(llama2_model())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **settings}
    return write_json(folder, tokenizer_config=settings, config={"model_type": "llama"})


def minicpm(folder):
    tokens = {32000: added("<|im_end|>"), 32001: added("<用户>", special=False)}
    return resaved(llama2(folder, legacy=True, added_tokens_decoder=tokens))


def phi3(folder):
    """Its tokenizer.json prepends the space in a normalizer, and transformers keeps that."""
    tokens = {32000: added("<|end|>", rstrip=True), 32001: added("<|user|>", rstrip=True)}
    resaved(llama2(folder, added_tokens_decoder=tokens))
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    edited(folder, pre_tokenizer=None, normalizer={"type": "Sequence", "normalizers": steps})
    return write_json(folder, config={"model_type": "phi3"})


def gemma(folder):
    words = ["\n", "\n\n", "<s>", "</s>"]
    model = trained_model(
        **{"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"},
        **{"add_dummy_prefix": False, "remove_extra_whitespaces": False},
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3},
        **{"bos_piece": "<bos>", "eos_piece": "<eos>", "control_symbols": ["<end_of_turn>"]},
        user_defined_symbols=["<mask>", *words],
    )
    (folder / "tokenizer.model").write_bytes(model)
    settings = {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True}
    resaved(write_json(folder, tokenizer_config=settings, config={"model_type": "gemma2"}))
    # As in the published files, its line ends and HTML tags are added words, not special ones.
    tokens = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    tokens = [token | {"special": token["content"] not in words} for token in tokens]
    return write_json(edited(folder, added_tokens=tokens), tokenizer_config=settings)


def qwen(folder):
    copy_files(hub_files(assets.GPT2), folder, "vocab.json", "merges.txt")
    tokens = {50257: added("<|im_end|>"), 50258: added("<tool_call>", special=False)}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": tokens}
    return resaved(write_json(folder, tokenizer_config=settings, config={"model_type": "qwen2"}))


def jina_chinese(folder):
    import tokenizers

    made = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    made.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.NFC(), tokenizers.normalizers.Lowercase()]
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=specials, show_progress=False)
    made.train_from_iterator([text for text, _ in published_cases("gpt-2")], trainer)
    made.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    made.save(str(folder / "tokenizer.json"))
    return write_json(folder, tokenizer_config={"tokenizer_class": "PreTrainedTokenizerFast"})


def bert_with_added_words(folder):
    hub(assets.MINILM, "vocab.txt")(folder)
    tokens = {30522: added("httpserver", special=False, normalized=True)}
    return resaved(write_json(folder, tokenizer_config={"added_tokens_decoder": tokens}))


FOLDERS = {
    "smollm2": hub(assets.SMOLLM2),
    "gpt2": hub(assets.GPT2),
    "roberta": hub(ROBERTA),
    "roberta-vocab-json": hub(ROBERTA, "vocab.json", "merges.txt"),
    "qwen": qwen,
    "jina-zh": jina_chinese,
    "llama2-model": llama2,
    "minicpm": minicpm,
    "phi3": phi3,
    "gemma": gemma,
    "t5": hub(assets.T5_SMALL),
    "t5-model": hub(assets.T5_SMALL, "spiece.model"),
    "flan-t5": hub(assets.FLAN_T5_SMALL),
    "xlm-roberta": hub(XLM_ROBERTA),
    "xlm-roberta-model": hub(XLM_ROBERTA, "sentencepiece.bpe.model"),
    "minilm": hub(assets.MINILM),
    "bert-cased": hub(BERT_CASED),
    "bert-vocab-txt": hub(BERT_CASED, "vocab.txt", "tokenizer_config.json"),
    "bert-added": bert_with_added_words,
}
SLOW = {"xlm-roberta", "xlm-roberta-model"}


def folders(names):
    cases = [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in names]
    return pytest.mark.parametrize("name", cases)


@attrs.frozen
class Pair:
    ours: inferloom.Tokenizer
    theirs: object


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    @functools.cache
    def load(name):
        folder = FOLDERS[name](tmp_path_factory.mktemp(name))
        # The class that SmolLM2's settings name drops the digit splitting of its tokenizer.json.
        reader = PreTrainedTokenizerFast if name == "smollm2" else AutoTokenizer
        return Pair(inferloom.load_tokenizer(folder), reader.from_pretrained(folder))

    yield load
    load.cache_clear()


def sample_texts():
    return [text for text, _ in published_cases("bert-bge")]


@folders(FOLDERS)
def test_folder_gives_transformers_ids(load, name):
    ours, theirs = attrs.astuple(load(name), recurse=False)
    spellings = list(theirs.get_added_vocab())

    def compare(text):
        assert ours.encode(text, parse_special=True) == theirs.encode(text)

    assert len(ours) == len(theirs)
    for text in sample_texts():
        compare(text)
    given(texts(*spellings[:4], *spellings[-3:]))(compare)()


@folders(FOLDERS)
def test_text_spells_no_control_token(load, name):
    ours, theirs = attrs.astuple(load(name), recurse=False)
    controls = set(theirs.all_special_ids) - {theirs.unk_token_id}
    text = " ".join(theirs.all_special_tokens) + "".join(theirs.all_special_tokens)

    assert controls <= ours.control_tokens
    assert not controls & set(ours.encode(text, add_special=False))


@folders(["minilm", "bert-vocab-txt", "roberta", "roberta-vocab-json", "t5", "xlm-roberta"])
def test_pair_is_joined_as_in_transformers(load, name):
    ours, theirs = attrs.astuple(load(name), recurse=False)
    pair = ("Who wrote it?", "Nobody knows.")
    expected = theirs(*pair, return_token_type_ids=True)

    for tokenizer in (ours, from_metadata(ours.gguf_metadata())):
        ids, start = tokenizer.encode_pair(*(tokenizer.encode(t, add_special=False) for t in pair))

        assert ids == expected["input_ids"]
        assert [int(index >= start) for index in range(len(ids))] == expected["token_type_ids"]


@folders(["t5", "flan-t5", "xlm-roberta", "bert-cased", "roberta", "jina-zh", "phi3"])
def test_exported_metadata_gives_transformers_ids(load, name):
    exported = from_metadata(load(name).ours.gguf_metadata())

    for text in sample_texts():
        assert exported.encode(text) == load(name).theirs.encode(text), text


def test_t5_gguf_of_llama_cpps_converter_gives_t5s_own_ids(load):
    tokenizer = inferloom.load_tokenizer(llama_cpp.gguf(assets.T5_SMALL))

    for text in sample_texts():
        assert tokenizer.encode(text) == load("t5").theirs.encode(text), text


# Cased BERT and Jina's Chinese tokenizer need a later llama.cpp than conda-forge has.
@folders(["smollm2", "roberta", "qwen", "minicpm", "gemma", "t5", "minilm"])
def test_llama_cpp_tokenizes_the_export_as_we_do_the_folder(load, name, tmp_path):
    ours = load(name).ours
    text = "Hello,  World!\n\n12345 apples weren't café-crème (w048) нещо 我想 🚀"
    metadata = {**tiny_models.tiny_llama().metadata, **ours.gguf_metadata()}
    with (tmp_path / "vocab.gguf").open("wb") as stream:
        write_gguf(stream, metadata, {}, threads=1, progress=print)

    done = llama_cpp.run("llama-tokenize", "-m", tmp_path / "vocab.gguf", "--ids", "-p", text)

    # That program adds special tokens only for a vocabulary that opens a text with one.
    assert json.loads(done.stdout) == ours.encode(text, add_special=bool(ours.prefix_tokens))


@pytest.mark.parametrize(
    ("name", "pre"), [("smollm2", "smollm"), ("gpt2", "gpt-2"), ("qwen", "qwen2")]
)
def test_pre_tokenizer_is_recognised_from_its_definition(load, name, pre):
    assert load(name).ours.gguf_metadata()[KEY + "pre"] == pre


@folders(["smollm2", "roberta", "minicpm", "t5", "minilm"])
def test_long_document_gives_transformers_ids(load, name):
    text = assets.shared_data("wiki.test.raw").read_text(encoding="utf-8")[:40_000]

    assert load(name).ours.encode(text, parse_special=True) == load(name).theirs.encode(text)


@pytest.mark.parametrize("character", ["q", " ", "\n"])
@folders(["t5", "minilm"])
def test_very_long_runs_give_transformers_ids(load, name, character):
    text = character * 200_000

    assert load(name).ours.encode(text) == load(name).theirs.encode(text)


@folders(["llama2-model", "phi3", "gemma", "smollm2", "t5"])
@pytest.mark.parametrize("text", ["ing fast", " and more"])
def test_continuation_adds_nothing_to_its_text(load, name, text):
    ours = load(name).ours

    assert b"".join(map(ours.token_bytes, ours.encode_continuation(text))).decode() == text
