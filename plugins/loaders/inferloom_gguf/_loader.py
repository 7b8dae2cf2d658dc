"""Opens a GGUF file, or all parts of a split one, as a checkpoint."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import attrs

from inferloom import Checkpoint, Config, Vocabulary
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom.loader import LoadRequest
from inferloom.tensor import Tensor, WeightType
from inferloom_files import MappedFile, existing_path, part_names
from inferloom_gguf._dialects import standardized
from inferloom_gguf._format import FORMAT_VERSION, FORMAT_VERSION_KEY, MAGIC
from inferloom_gguf._header import Header, damaged, read_header

Part = tuple[MappedFile, Header]


def accepts(source: str) -> bool:
    path = existing_path(source)
    if path is None or not path.is_file():
        return False
    return path.suffix.lower() == ".gguf" or has_magic(path)


def has_magic(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return stream.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def files_of(path: Path) -> list[Path]:
    """All parts of a split model, given any one; for another file, just that file."""
    return [path.parent / name for name in part_names(path.name)]


def load(request: LoadRequest) -> Checkpoint:
    parts = _open_parts(Path(request.source).expanduser())
    first = next(parts)
    file, header = first
    settings = _settings(first)
    if settings.integer(FORMAT_VERSION_KEY, FORMAT_VERSION) > FORMAT_VERSION:
        raise UnsupportedModel(
            f"{file.path} was written by a newer inferloom, in format version "
            f"{settings.get(FORMAT_VERSION_KEY)}; this one reads {FORMAT_VERSION}. Upgrade it."
        )

    tensors: dict[str, Tensor] = {}
    if not request.vocabulary_only:
        tensors = _gather_tensors([first, *parts], request.weight_types.values())
        expected = settings.integer("split.tensors.count", len(tensors), minimum=0)
        if expected != len(tensors):
            raise damaged(file, f"its parts hold {len(tensors):,} tensors, not {expected:,}")

    metadata = {
        key: value for key, value in header.metadata.items() if not key.startswith("split.")
    }
    checkpoint = standardized(Checkpoint(source=request.source, metadata=metadata, tensors=tensors))
    tokenizer = {
        key: value for key, value in checkpoint.metadata.items() if key.startswith("tokenizer.")
    }
    has_tokens = "tokenizer.ggml.tokens" in tokenizer
    vocabulary = Vocabulary(source=request.source, metadata=tokenizer) if has_tokens else None
    return attrs.evolve(checkpoint, vocabulary=vocabulary)


def _open(path: Path) -> Part:
    file = MappedFile(path)
    return file, read_header(file)


def _settings(part: Part) -> Config:
    file, header = part
    return Config(source=str(file.path), values=header.metadata)


def _number_and_count(part: Part) -> tuple[int, int]:
    """Which part this is, from 1, and of how many. Merging a split file leaves a count of 0."""
    settings = _settings(part)
    number = settings.integer("split.no", 0, minimum=0) + 1
    return number, max(1, settings.integer("split.count", 1, minimum=0))


def _open_parts(path: Path) -> Iterator[Part]:
    """Open the parts in order, given any one of them."""
    given = _open(path)
    given_number, count = _number_and_count(given)
    if count == 1:
        yield given
        return
    siblings = files_of(path)
    if len(siblings) != count:
        raise ModelFileError(
            f"{path} is part {given_number} of {count} of a split model. The others can be found "
            f"only if all are named like NAME-{given_number:05}-of-{count:05}.gguf."
        )
    for number, sibling in enumerate(siblings, 1):
        if not sibling.exists():
            raise ModelFileError(
                f"{sibling} is missing. It is part {number} of {count} of this model; "
                "put all parts in one folder."
            )
        part = given if sibling == path else _open(sibling)
        if _number_and_count(part) != (number, count):
            raise damaged(
                part[0], "it says that it is part {} of {}".format(*_number_and_count(part))
            )
        yield part


def _gather_tensors(parts: list[Part], weight_types: Iterable[WeightType]) -> dict[str, Tensor]:
    # Reversed, so that of two types with one id the first, which has precedence, is kept.
    types = {kind.gguf_id: kind for kind in reversed([*weight_types]) if kind.gguf_id is not None}
    tensors: dict[str, Tensor] = {}
    for file, header in parts:
        for tensor in _map_tensors(file, header, types):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise damaged(file, f"the tensor {tensor.name!r:.80} occurs twice")
    return tensors


def _map_tensors(file: MappedFile, header: Header, types: Mapping[int, WeightType]) -> list[Tensor]:
    end = 0
    for info in sorted(header.tensors, key=lambda info: info.offset):
        tensor = f"the tensor {info.name!r:.80}"
        kind = types.get(info.type_id)
        if kind is None:
            raise UnsupportedModel(
                f"{file.path}: {tensor} has the type id {info.type_id}, which no installed plugin "
                f"reads. Get the model in one of: {', '.join(t.name for t in types.values())}."
            )
        if info.shape[-1] % kind.block_size:
            blocks = f"whole {kind.name} blocks of {kind.block_size}"
            raise damaged(file, f"{tensor} has rows of {info.shape[-1]:,}, not of {blocks}")
        if info.offset % header.alignment:
            raise damaged(file, f"the offset of {tensor} is no multiple of {header.alignment}")
        if info.offset < end:
            raise damaged(file, f"the offset of {tensor} lies inside the tensor before it")
        end = info.offset + kind.row_bytes(math.prod(info.shape))
    if header.tensors:
        file.require(header.data_start + end, "its tensors")
    return [
        file.tensor(info.name, info.shape, types[info.type_id], header.data_start + info.offset)
        for info in header.tensors
    ]
