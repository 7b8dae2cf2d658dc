"""A LoRA adapter as the peft library saves it, under GGUF's keys for one."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from inferloom import Checkpoint, Config, Tensor
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom_files import read_json_object

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_APPLIED = {"peft_type", "r", "lora_alpha", "use_rslora", "alpha_pattern", "rank_pattern"}
# These say which matrices were trained, and how. The tensors hold all that came of it.
_OF_TRAINING = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode"),
    *("peft_version", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    *("ensure_weight_tying", "init_lora_weights", "bias"),
}
# The others, such as PiSSA, change the base model's weights too.
_PLAIN_INITIALIZATIONS = [True, False, "gaussian", "eva", "orthogonal"]


def read_settings(folder: Path) -> Config:
    """Refuse by name whatever would make the adapter more than a plain LoRA."""
    path = folder / ADAPTER_CONFIG
    c = Config(source=str(path), values=read_json_object(path, ModelFileError))
    c.choice("peft_type", ["LORA"])
    c.choice("bias", ["none"], "none")
    c.choice("init_lora_weights", _PLAIN_INITIALIZATIONS, True)
    for key, value in c.values.items():
        if value and key not in _APPLIED | _OF_TRAINING:
            raise c.unsupported(key, "only plain LoRA is. peft's merge_and_unload() can merge it")
    return c


def adapter_checkpoint(source: str, c: Config, stored: Iterable[Tensor]) -> Checkpoint:
    tensors = {}
    for tensor in stored:
        if tensor.name.endswith(".base_layer.weight"):  # peft's copy of a table that it adapts
            continue
        if not (found := _FACTOR.fullmatch(tensor.name)) or len(tensor.shape) != 2:
            raise UnsupportedModel(
                f"{source} holds {tensor.name!r:.100}, which is no LoRA matrix. Running without it "
                "would give wrong answers."
            )
        module, is_table, letter = found.groups()
        values = tensor.to_numpy()
        if letter == "B":
            values *= np.float32(_scale(c, module, rank=tensor.columns))
        if is_table:  # its change is the transpose of the product
            values, letter = values.T, "B" if letter == "A" else "A"
        name = f"{module}.weight.lora_{letter.lower()}"
        tensors[name] = Tensor.from_array(name, values)
    metadata: dict[str, Any] = {"general.type": "adapter", "adapter.type": "lora"}
    metadata["general.base_model.0.name"] = c.text("base_model_name_or_path", "")
    return Checkpoint(source=source, metadata=metadata, tensors=tensors)


def _scale(c: Config, module: str, rank: int) -> float:
    alphas = c.section("alpha_pattern")
    try:
        own = [
            key for key in c.get("alpha_pattern", {}) if re.fullmatch(rf"(.*\.)?({key})", module)
        ]
    except re.error:
        raise c.wrong("alpha_pattern", "keyed by regular expressions") from None
    alpha = alphas.number(own[0]) if own else c.number("lora_alpha", 8.0)
    return alpha / (math.sqrt(rank) if c.flag("use_rslora", False) else rank)
