"""Tokenizer files and texts for tests. Where the real files are gated, they are rebuilt."""

import functools
import io
import json
import shutil
from pathlib import Path

from hypothesis import strategies as st

import inferloom
from inferloom.registry import discover
from inferloom.sources import open_tokenizer
from support import assets

KEY = "tokenizer.ggml."
BERT_CASED = "google-bert/bert-base-cased"
ROBERTA = "FacebookAI/roberta-base"
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"

_FRAGMENTS = [
    *(" ", "  ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000", "the", " The", "ing", "HTTPServer"),
    *("'s", "'LL", "1", "2024", "3333333", "½", ".", "...", "?!", "/", "_", "{", "<", ">", "##"),
    *("é", "e\u0301", "ß", "İ", "ﬁ", "Ａ", "Việt", "нещо", "我想", "한국", "🚀", "👩\u200d💻"),
]


def texts(*extra):
    """Texts that mix what pre-tokenizers tell apart with any assigned character."""
    characters = st.characters(exclude_categories=("Cs", "Cn"))
    return st.lists(st.sampled_from([*_FRAGMENTS, *extra]) | characters, max_size=20).map("".join)


def published_file(name):
    return assets.shared_data(f"vocab/ggml-vocab-{name}.gguf")


@functools.cache
def published(name):
    """One of llama.cpp's test vocabularies, or Meta's "llama3" or "llama4"."""
    is_meta = name in ("llama3", "llama4")
    return inferloom.load_tokenizer(
        assets.meta_vocabulary(name) if is_meta else published_file(name)
    )


def published_cases(name):
    return cases_beside(published_file(name))


def cases_beside(path):
    """llama.cpp's test texts for a vocabulary, each with its ids."""
    inputs = Path(f"{path}.inp").read_bytes().decode()
    outputs = Path(f"{path}.out").read_text().splitlines()
    expected = [[int(token) for token in line.split()] for line in outputs]
    separator = "\n__ggml_vocab_test__\n"
    return list(zip(inputs.removesuffix(separator).split(separator), expected, strict=True))


def from_metadata(metadata):
    return open_tokenizer(inferloom.Vocabulary(source="test.gguf", metadata=metadata), discover())


def from_keys(**keys):
    return from_metadata({KEY + key: value for key, value in keys.items()})


@functools.cache
def hub_files(repository):
    """A hub model's folder, which need not hold its weights."""
    from huggingface_hub import snapshot_download

    names = ["tokenizer*", "special_tokens_map.json", "*config.json", "*.model", "*.txt", "vocab*"]
    return Path(snapshot_download(repository, allow_patterns=names, ignore_patterns=["*/*"]))


def copy_files(source, target, *names):
    for name in names:
        shutil.copy(source / name, target / name)
    return target


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@functools.cache
def llama2_model():
    """The bytes of Llama 2's tokenizer.model, made from its GGUF with Google's own schema."""
    from sentencepiece import sentencepiece_model_pb2

    metadata = published("llama-spm").gguf_metadata()
    model = sentencepiece_model_pb2.ModelProto()
    columns = (metadata[KEY + key] for key in ("tokens", "scores", "token_type"))
    for piece, score, kind in zip(*columns, strict=True):
        model.pieces.add(piece=piece, score=score, type=kind)
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.remove_extra_whitespaces = False
    return model.SerializeToString()


def trained_model(**settings):
    """The bytes of a small SentencePiece model, trained with the given settings."""
    import sentencepiece

    with assets.shared_data("wiki.test.raw").open(encoding="utf-8") as stream:
        lines = stream.read(30_000).splitlines()
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=700,
        num_threads=1,
        minloglevel=2,
        **settings,
    )
    return model.getvalue()
