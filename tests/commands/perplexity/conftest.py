import numpy as np
import pytest

from support import tiny_models


@pytest.fixture(scope="session")
def story():
    """2,000 characters of made-up words on short lines. A tiny model takes each as one token."""
    rng = np.random.default_rng(0)
    characters = rng.choice(list("etaoinshrdlu    .\n"), 1999)
    return "".join(characters) + "."


@pytest.fixture
def story_file(story, saved):
    return saved(story + "\n", "story.txt")


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    """A tiny model with the vocabulary size and context of a large one."""
    checkpoint = tiny_models.tiny_llama(
        width=32, layers=1, heads=1, kv_heads=1, vocabulary_size=128_000, context=8192, tied=True
    )
    keys = tiny_models.byte_vocabulary()
    unused = range(tiny_models.BYTE_VOCABULARY_SIZE, 128_000)
    keys["tokenizer.ggml.tokens"] += [f"[{token}]" for token in unused]
    keys["tokenizer.ggml.token_type"] += [1] * len(unused)
    checkpoint.metadata.update(keys)
    return tiny_models.write_gguf(checkpoint, tmp_path_factory.mktemp("wide") / "wide.gguf")
