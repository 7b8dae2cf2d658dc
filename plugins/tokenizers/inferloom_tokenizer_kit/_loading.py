"""From where a vocabulary is stored to the builder for that kind of storage."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from inferloom import Vocabulary
from inferloom.errors import InferloomError, ModelFileError
from inferloom_tokenizer_kit._table import KEY_PREFIX, NO_TOKEN, TokenTable
from inferloom_tokenizer_kit._tokenizer_files import TokenizerFiles

_FILE_NAMES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "vocab.txt",
    "vocab.json",
)
"""The files that hold a vocabulary. Of those in a folder, the first one counts."""

Built = TypeVar("Built")

_log = logging.getLogger("inferloom.tokenizer")


def build_tokenizer(
    vocabulary: Vocabulary,
    *,
    from_gguf: Callable[[TokenTable], Built | None],
    from_files: Callable[[TokenizerFiles], Built | None],
) -> Built | None:
    """Call whichever builder applies. Each returns None for another kind of tokenizer."""
    if vocabulary.path is None:
        return _without_stray_ids(vocabulary, from_gguf)
    path = _vocabulary_file(vocabulary.path)
    if path is None:
        return None
    files = TokenizerFiles(source=vocabulary.source, path=path, overrides=vocabulary.metadata)
    try:
        return from_files(files)
    except InferloomError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        # Builders index into JSON freely, so this is how JSON of an unexpected shape shows.
        raise ModelFileError(
            f"{path} or the settings beside it are not laid out as a tokenizer's are "
            f"({type(error).__name__}: {error!s:.200}). Fetch the files again."
        ) from error


def _without_stray_ids(
    vocabulary: Vocabulary, build: Callable[[TokenTable], Built | None]
) -> Built | None:
    """As in llama.cpp, a special token's id past the vocabulary counts as not given."""
    tokens = vocabulary.metadata.get(KEY_PREFIX + "tokens")
    size = len(tokens) if isinstance(tokens, list) else NO_TOKEN
    strays = [
        key
        for key, value in vocabulary.metadata.items()
        if key.endswith("_token_id") and isinstance(value, int) and size <= value < NO_TOKEN
    ]
    metadata = {key: value for key, value in vocabulary.metadata.items() if key not in strays}
    built = build(TokenTable(source=vocabulary.source, metadata=metadata))
    if built is not None:
        for key in strays:
            _log.warning("%s: %r is past the %d tokens, so unused.", vocabulary.source, key, size)
    return built


def _vocabulary_file(path: Path) -> Path | None:
    usual = [path / name for name in _FILE_NAMES]
    others = sorted([*path.glob("*.model"), *path.glob("*.tiktoken")])
    candidates = usual + others if path.is_dir() else [path]
    return next(filter(Path.is_file, candidates), None)
