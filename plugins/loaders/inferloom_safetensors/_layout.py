"""Which files of a Hugging Face model hold its weights, whether in a folder or on the hub."""

from collections.abc import Callable, Collection
from pathlib import Path, PureWindowsPath
from typing import Any

from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom_files import part_names, read_json, read_json_object
from inferloom_safetensors import _mxfp4
from inferloom_safetensors._peft import ADAPTER_CONFIG

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
PICKLE_ADVICE = (
    "Pickles can run code when opened, so they are not read. Use a safetensors or GGUF copy of the "
    "model; transformers' `from_pretrained(...).save_pretrained(FOLDER)` writes one."
)


def list_weight_files(
    source: str, names: Collection[str], fetch: Callable[[list[str]], Path]
) -> list[str]:
    """Name the files that hold a remote model's weights, or raise if it could not be loaded.

    `fetch` downloads the small files that it is given, and returns their folder.
    """
    weights = choose_weights([name for name in names if "/" not in name], source)
    if CONFIG not in names:
        raise ModelFileError(f"{source} has no {CONFIG} to say what model it holds.")
    is_indexed = weights == [INDEX]
    folder = fetch([CONFIG, INDEX] if is_indexed else [CONFIG])
    read_config(folder / CONFIG, source)
    return index_shards(folder / INDEX) if is_indexed else weights


def read_config(path: Path, source: str) -> dict[str, Any]:
    """Read `config.json`, and refuse a model that GPTQ, AWQ or the like has quantized."""
    config = read_json_object(path, ModelFileError)
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        if method != _mxfp4.METHOD:
            how = f"with {method!r:.40}" if method else "by another tool"
            raise foreign_quantization(source, how)
    return config


def foreign_quantization(source: str, how: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"{source} is quantized {how}. GPTQ, AWQ and the like cannot be read: use a GGUF of the "
        "model, or its original weights with quantize=."
    )


def choose_weights(names: Collection[str], source: str) -> list[str]:
    """Pick the weight files from a model's file names; `[INDEX]` if an index lists them."""
    for name in ("model.safetensors", INDEX):
        if name in names:
            return [name]
    if ADAPTER_CONFIG in names:
        raise UnsupportedModel(
            f"{source} is an adapter, not a whole model. Load its base model, and give this one to "
            "adapters=."
        )
    found = sorted(name for name in names if name.endswith(".safetensors"))
    if found and set(found) <= set(shards := part_names(found[0])):
        return shards
    if choices := found or sorted(name for name in names if name.lower().endswith(".gguf")):
        raise ModelFileError(f"Name one of the files in {source}: {', '.join(choices)}.")
    pickles = [name for name in names if name.endswith(PICKLE_SUFFIXES)]
    if pickles:
        name = min(pickles, key=lambda name: ("model" not in name, name))
        raise UnsupportedModel(f"{source} has its weights only as {name}. {PICKLE_ADVICE}")
    raise ModelFileError(f"{source} holds no weights: it has no .safetensors or .gguf file.")


def index_shards(path: Path) -> list[str]:
    """The files that an index spreads the tensors over."""
    index = read_json(path, ModelFileError)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelFileError(f"{path} lacks the 'weight_map' that says where each tensor is.")
    for shard in weight_map.values():
        if not _is_file_name(shard):
            raise ModelFileError(f"{path} names {shard!r:.80}, which is not a file beside it.")
    return sorted(set(weight_map.values()))


def _is_file_name(name: object) -> bool:
    # Windows' rules for what separates a path include everyone else's.
    return isinstance(name, str) and name.isprintable() and PureWindowsPath(name).name == name
