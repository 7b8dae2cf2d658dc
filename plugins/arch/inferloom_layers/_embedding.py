"""Pooling and its neighbours: from a sentence-transformers folder to keys, and on to `Outputs`."""

from pathlib import Path
from typing import Any

import attrs

from inferloom import Checkpoint, Config, Outputs, Pooling
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom_files import read_json
from inferloom_layers._huggingface import folder_config, read_config

_POOLING_TYPES: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "last"}
_NO_POOLING_TYPES = (0, 4)  # "none" and "rank"
_MODES = {"mean": "mean", "cls": "cls", "lasttoken": "last", "max": "max"}
_MODE_FLAGS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_max_tokens": "max",
}
_PIPELINE = ["Transformer", "Pooling", "Normalize"]


def with_embedding_settings(outputs: Outputs, c: Config) -> Outputs:
    """Replace an architecture's own pooling, normalisation and length by those of the file."""
    pooling_type = c.choice("pooling_type", [*_POOLING_TYPES, *_NO_POOLING_TYPES], 0)
    pooling = _POOLING_TYPES.get(pooling_type, outputs.pooling)
    length = c.integer("inferloom.max_length", outputs.context_length)
    return attrs.evolve(
        outputs,
        pooling=c.choice("inferloom.pooling", [*_POOLING_TYPES.values(), "max"], pooling),
        normalize=c.flag("inferloom.normalize", outputs.normalize),
        context_length=min(length, outputs.context_length),
    )


def translate_embedding_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Read the files that sentence-transformers adds to a folder, if they are there."""
    folder = checkpoint.folder
    if folder is None or not (folder / "modules.json").exists():
        return {}
    kinds, paths = _modules(folder / "modules.json")
    if kinds != _PIPELINE[: len(kinds)]:
        raise UnsupportedModel(
            f"{folder / 'modules.json'} lists the modules {', '.join(kinds)}, but only "
            f"{', '.join(_PIPELINE)} can be applied. Without that file, the folder loads as a "
            "bare transformer, whose vectors are not the model's."
        )
    _refuse_other_steps(checkpoint)
    settings: dict[str, Any] = {"inferloom.max_length": _max_length(checkpoint)}
    if "Pooling" in kinds:
        pooling = _pooling(read_config(folder / paths[1] / "config.json"))
        types = {name: number for number, name in _POOLING_TYPES.items()}
        settings |= {
            "pooling_type": types.get(pooling),
            "inferloom.pooling": None if pooling in types else pooling,
            "inferloom.normalize": "Normalize" in kinds,
        }
    return settings


def _refuse_other_steps(checkpoint: Checkpoint) -> None:
    transformer = folder_config(checkpoint, "sentence_bert_config.json")
    for key in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        if transformer.get(key):
            raise transformer.unsupported(key, "every text is tokenized in the same way")
    model = folder_config(checkpoint, "config_sentence_transformers.json")
    if "default_prompt_name" in model:
        prompts = model.get("prompts")
        if not isinstance(prompts, dict) or prompts.get(model.text("default_prompt_name")):
            why = "remove it, and put the prompt before each text"
            raise model.unsupported("default_prompt_name", why)
    if "truncate_dim" in model:
        raise model.unsupported("truncate_dim", "remove it, and cut the vectors yourself")


def _modules(path: Path) -> tuple[list[str], list[str]]:
    """Return each module's kind and folder. A class from outside the library keeps its path."""
    modules = read_json(path, ModelFileError)
    if not isinstance(modules, list) or not all(isinstance(entry, dict) for entry in modules):
        raise ModelFileError(f"{path} must hold a list of objects.")
    entries = [Config(source=str(path), values=entry) for entry in modules]
    kinds = [
        name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        for name in (entry.text("type") for entry in entries)
    ]
    return kinds, [entry.text("path", "") for entry in entries]


def _pooling(c: Config) -> Any:
    flagged = [key for key in c.values if key.startswith("pooling_mode_") and c.flag(key, False)]
    modes = c.get("pooling_mode") or [_MODE_FLAGS.get(key, key) for key in flagged] or "mean"
    mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
    if not isinstance(mode, str) or mode not in _MODES:
        raise UnsupportedModel(
            f"{c.source} asks for the pooling {mode!r:.80}, but only one of "
            f"{', '.join(_MODES)} can be applied."
        )
    return _MODES[mode]


def _max_length(checkpoint: Checkpoint) -> int | None:
    transformer = folder_config(checkpoint, "sentence_bert_config.json")
    if "max_seq_length" in transformer:
        return transformer.integer("max_seq_length")
    # Newer folders keep it with the tokenizer, where a huge number stands for no limit.
    tokenizer = folder_config(checkpoint, "tokenizer_config.json")
    if tokenizer.number("model_max_length", 2**31) < 2**31:
        return tokenizer.integer("model_max_length")
    return None
