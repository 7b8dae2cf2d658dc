"""Which files of a Hugging Face model hold its weights, be they in a folder or on the hub."""

from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import Any

from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom_files import part_names, read_json, read_json_object

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
PICKLE_ADVICE = (
    "Pickles can run code when opened, so they are not read. Use a safetensors or GGUF copy of the "
    "model; transformers' `from_pretrained(...).save_pretrained(FOLDER)` writes one."
)


def check_config(path: Path, source: str) -> dict[str, Any]:
    """Read `config.json`, and refuse a model whose weights another tool has packed."""
    config = read_json_object(path, ModelFileError)
    if packing := config.get("quantization_config"):
        method = packing.get("quant_method") if isinstance(packing, dict) else None
        raise packed_weights(source, f"with {method!r:.40}" if method else "by another tool")
    return config


def packed_weights(source: str, how: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"{source} is quantized {how}. GPTQ, AWQ and the like cannot be read: use a GGUF of the "
        "model, or its original weights with `quantize`."
    )


def choose_weights(names: Collection[str], source: str) -> list[str]:
    """Pick the weight files from a model's file names. `[INDEX]` leaves it to `index_shards`."""
    for name in ("model.safetensors", INDEX):
        if name in names:
            return [name]
    if "adapter_config.json" in names:
        raise UnsupportedModel(
            f"{source} is an adapter, not a whole model. Merge it into its base model first."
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
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict) or not places:
        raise ModelFileError(f"{path} lacks the 'weight_map' that says where each tensor is.")
    for shard in places.values():
        if not _is_file_name(shard):
            raise ModelFileError(f"{path} names {shard!r:.80}, which is not a file beside it.")
    return sorted(set(places.values()))


def _is_file_name(name: object) -> bool:
    # Windows' rules for what separates a path include everyone else's.
    return isinstance(name, str) and name.isprintable() and PureWindowsPath(name).name == name
