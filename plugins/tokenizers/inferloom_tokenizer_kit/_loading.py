"""From where a vocabulary is stored to the builder for that kind of storage."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from inferloom import Vocabulary
from inferloom.errors import InferloomError, ModelFileError
from inferloom_tokenizer_kit._table import TokenTable
from inferloom_tokenizer_kit._tokenizer_files import TokenizerFiles

_FILE_NAMES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.txt",
    "vocab.json",
)
"""The files that hold a vocabulary. Of those in a folder, the first one counts."""

Built = TypeVar("Built")


def build_tokenizer(
    vocabulary: Vocabulary,
    *,
    from_gguf: Callable[[TokenTable], Built | None],
    from_files: Callable[[TokenizerFiles], Built | None],
) -> Built | None:
    """Call whichever builder applies. Each returns None for another kind of tokenizer."""
    if vocabulary.path is None:
        return from_gguf(TokenTable(source=vocabulary.source, metadata=vocabulary.metadata))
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


def _vocabulary_file(path: Path) -> Path | None:
    usual = [path / name for name in _FILE_NAMES]
    others = sorted([*path.glob("*.model"), *path.glob("*.tiktoken")])
    candidates = usual + others if path.is_dir() else [path]
    return next(filter(Path.is_file, candidates), None)
