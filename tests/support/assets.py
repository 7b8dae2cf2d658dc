"""Real models and public data for tests. Downloads and conversions are kept between runs."""

import functools
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import filelock
import pytest

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("INFERLOOM_TEST_CACHE", Path.home() / ".cache" / "inferloom-tests"))

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_DENSE = "ibm-granite/granite-4.0-350m"
GPT2 = "openai-community/gpt2"
T5_SMALL = "google-t5/t5-small"
FLAN_T5_SMALL = "google/flan-t5-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
E5 = "intfloat/e5-small-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
BART_MNLI = "facebook/bart-large-mnli"
BART_CNN = "facebook/bart-large-cnn"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def shared_data(name):
    """A public test file that lies beside the checkout and is read in place."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the public test data is absent: {folder}", allow_module_level=True)
    return folder / name


@functools.cache
def hub_folder(repository):
    from huggingface_hub import snapshot_download

    files = ["*.json", "model.safetensors", "*.model", "*.txt", "*.jinja"]
    other_runtimes = ["onnx/*", "openvino/*", "runs/*"]
    return Path(snapshot_download(repository, allow_patterns=files, ignore_patterns=other_runtimes))


def cached(name, make):
    """Return a path in the cache, which `make(path)` fills on first use."""
    path = CACHE / name
    if not path.exists():
        with exclusively(name), tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            if not path.exists():
                make(Path(scratch, name))
                Path(scratch, name).rename(path)
    return path


def exclusively(name):
    """Keeps test processes that run side by side from making the same thing at once."""
    CACHE.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(CACHE / f"{name}.lock")


def unpacked_package(requirement):
    """The files of a package from PyPI, which is downloaded but not installed."""

    def make(path):
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "-d", path.parent]
        subprocess.run([*download, requirement], check=True, capture_output=True)
        (archive,) = path.parent.iterdir()
        if archive.suffix == ".whl":
            with zipfile.ZipFile(archive) as wheel:
                wheel.extractall(path)
        else:
            with tarfile.open(archive) as source:
                source.extractall(path, filter="data")

    return cached(requirement.replace("==", "-"), make)


def meta_vocabulary(family):
    """Meta's tiktoken file for "llama3" or "llama4"."""
    return unpacked_package("llama-models==0.3.0") / "llama_models" / family / "tokenizer.model"
