"""The last loader asked: it opens a file as a tokenizer, or says why the file is no model."""

from pathlib import Path

from inferloom import Checkpoint, Vocabulary
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom.loader import LoadRequest
from inferloom_files import MappedFile, existing_path
from inferloom_safetensors._layout import PICKLE_ADVICE, PICKLE_SUFFIXES

_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02")  # PyTorch's zip archive, and its older bare pickle


def accepts(source: str) -> bool:
    return existing_path(source) is not None


def load(request: LoadRequest) -> Checkpoint:
    path = Path(request.source).expanduser()
    file = MappedFile(path)
    if path.suffix in PICKLE_SUFFIXES and file.stream.read(4).startswith(_PICKLE_STARTS):
        raise UnsupportedModel(f"{path} is a PyTorch pickle. {PICKLE_ADVICE}")
    if not request.vocabulary_only:
        raise ModelFileError(
            f"{path} is not a model: it is neither a GGUF nor a .safetensors file. "
            "For a Hugging Face model, give the folder."
        )
    vocabulary = Vocabulary(source=request.source, path=path)
    return Checkpoint(source=request.source, metadata={}, tensors={}, vocabulary=vocabulary)
