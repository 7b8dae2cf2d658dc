"""Opens a Hugging Face folder, or one safetensors file in it, as a checkpoint."""

import contextlib
from pathlib import Path

import attrs

from inferloom import Checkpoint, Vocabulary
from inferloom.errors import ModelFileError
from inferloom.loader import LoadRequest
from inferloom.tensor import Tensor
from inferloom_files import existing_path, part_names, read_json_object
from inferloom_safetensors import _peft
from inferloom_safetensors._layout import (
    CONFIG,
    INDEX,
    PICKLE_ADVICE,
    choose_weights,
    index_shards,
    read_config,
)
from inferloom_safetensors._mxfp4 import join_blocks_and_scales
from inferloom_safetensors._reader import read_tensors
from inferloom_safetensors._sampling import sampling_keys

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
_TOKENIZER_SUFFIXES = (".model", ".tiktoken")


def accepts(source: str) -> bool:
    path = existing_path(source)
    return path is not None and (path.is_dir() or path.suffix == ".safetensors")


def load(request: LoadRequest) -> Checkpoint:
    path = Path(request.source).expanduser()
    folder = path if path.is_dir() else path.parent
    try:
        names = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
    except OSError as cause:
        raise ModelFileError(f"Cannot read {folder}: {cause.strerror}.") from None

    if request.adapter_only:
        return _adapter(folder, request)
    has_tokenizer = any(
        name in _TOKENIZER_FILES or name.endswith(_TOKENIZER_SUFFIXES) for name in names
    )
    vocabulary = Vocabulary(source=request.source, path=folder) if has_tokenizer else None
    empty = Checkpoint(
        source=request.source, metadata={}, tensors={}, vocabulary=vocabulary, folder=folder
    )
    if request.vocabulary_only:
        with contextlib.suppress(ModelFileError):  # a tokenizer does without it
            return attrs.evolve(empty, metadata=read_json_object(folder / CONFIG, ModelFileError))
        return empty

    config = read_config(folder / CONFIG, request.source) if CONFIG in names else None
    files = _weight_files(path, folder, names)
    tensors = _gather_tensors([folder / name for name in files], request)
    if config is None:
        raise ModelFileError(
            f"{folder} has no {CONFIG}, which says what model the weights belong to. "
            "Put the model's own beside them."
        )
    return attrs.evolve(
        empty,
        metadata=config,
        tensors=tensors,
        sampling=sampling_keys(folder, config),
        module_tensors=_module_tensors(folder, request) if "modules.json" in names else {},
        fixed_adapter=_adapter(folder, request) if _peft.ADAPTER_CONFIG in names else None,
    )


def _adapter(folder: Path, request: LoadRequest) -> Checkpoint:
    if not (folder / _peft.ADAPTER_CONFIG).is_file():
        raise ModelFileError(f"{folder} is no LoRA adapter: it has no {_peft.ADAPTER_CONFIG}.")
    settings = _peft.read_settings(folder)
    if not (path := folder / _peft.ADAPTER_WEIGHTS).is_file():
        advice = f" {PICKLE_ADVICE}" if path.with_suffix(".bin").exists() else ""
        raise ModelFileError(f"{folder} has an {_peft.ADAPTER_CONFIG}, but no {path.name}.{advice}")
    stored = read_tensors(path, request.weight_types)
    return _peft.adapter_checkpoint(request.source, settings, stored)


def _module_tensors(folder: Path, request: LoadRequest) -> dict[str, Tensor]:
    return {
        f"{path.parent.name}/{tensor.name}": tensor
        for path in sorted(folder.glob("[1-9]*_*/model.safetensors"))
        for tensor in read_tensors(path, request.weight_types)
    }


def _weight_files(path: Path, folder: Path, names: set[str]) -> list[str]:
    if path == folder:
        files = choose_weights(names, str(folder))
        return index_shards(folder / INDEX) if files == [INDEX] else files
    # Naming one shard loads them all.
    shards = index_shards(folder / INDEX) if INDEX in names else []
    return shards if path.name in shards else part_names(path.name)


def _gather_tensors(paths: list[Path], request: LoadRequest) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        if existing_path(str(path)) is None:
            raise ModelFileError(f"{path} is missing. It holds weights of this model; download it.")
        for tensor in read_tensors(path, request.weight_types):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ModelFileError(
                    f"{path} holds {tensor.name!r:.80}, and so does another shard. "
                    "Download the model again."
                )
    return join_blocks_and_scales(tensors, request.weight_types, request.source)
