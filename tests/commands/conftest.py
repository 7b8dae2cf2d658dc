import functools
from types import SimpleNamespace

import pytest

import inferloom
from support import tiny_models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """GGUF files of tiny models. Each byte of a text is one token, and the context is 256."""
    checkpoints = {
        "llama": tiny_models.tiny_llama(vocabulary=True),
        "other_llama": tiny_models.tiny_llama(vocabulary=True, seed=1),
        "base_llama": tiny_models.tiny_llama(vocabulary=True, chat_template=None),
        "t5": tiny_models.tiny_t5(vocabulary=True),
        "bert": tiny_models.tiny_bert(vocabulary=True),
        "reranker": tiny_models.tiny_bert(vocabulary=True, reranker=True),
    }
    folder = tmp_path_factory.mktemp("tiny")
    return SimpleNamespace(
        **{
            name: tiny_models.write_gguf(checkpoint, folder / f"{name}.gguf")
            for name, checkpoint in checkpoints.items()
        }
    )


@pytest.fixture(scope="session")
def api():
    """Loads a file through the Python API, which says what a command has to print."""
    return functools.cache(lambda path: inferloom.load(path, threads=1))


@pytest.fixture
def saved(tmp_path):
    """Saves a text, or bytes, and gives the path."""

    def save(content, name="input.txt"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
