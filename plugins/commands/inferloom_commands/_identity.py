"""What identifies a bulk run in its journal: the model's weights, and the settings."""

import hashlib
from collections.abc import Mapping
from typing import Any

from inferloom.registry import Registry
from inferloom.results import ModelInfo
from inferloom.sources import open_adapter, open_checkpoint
from inferloom_command_kit import ModelOptions
from inferloom_commands._inputs import Inputs

# The first release's loader did not produce these keys. Hashing them would keep its runs from
# being resumed.
_UNHASHED_KEYS = (".inferloom.pools_prompt",)


def run_settings(
    info: ModelInfo, options: ModelOptions, inputs: Inputs, format: str, own: Mapping[str, Any]
) -> dict[str, Any]:
    settings = {
        "backend": info.backend,
        "context": info.context,
        "cache_type_k": info.cache_type_k,
        "cache_type_v": info.cache_type_v,
        "quantize": options.keywords.get("quantize", "").upper() or None,
        "revision": options.keywords.get("revision"),
        "overrides": options.keywords.get("overrides"),
        "jsonl": inputs.kind == "jsonl",
        "csv": inputs.kind == "csv" or None,
        "field": inputs.field,
        "pair_field": inputs.pair_field,
        "template": inputs.template,
        "format": format,
        **own,
    }
    return {name: value for name, value in settings.items() if value is not None}


def fingerprint(options: ModelOptions, registry: Registry) -> str:
    """Hash the metadata and three rows of each tensor. Stored journals depend on this recipe."""
    revision, overrides = map(options.keywords.get, ("revision", "overrides"))
    checkpoint = open_checkpoint(options.source, registry, revision=revision, overrides=overrides)
    digest = hashlib.sha256()
    for name, tensor in sorted(checkpoint.tensors.items()):
        digest.update(f"{name} {tensor.type.name} {list(tensor.shape)}".encode())
        for row in (0, tensor.row_count // 2, tensor.row_count - 1):
            digest.update(tensor.read(row, row + 1).tobytes())
    for key, value in sorted(checkpoint.metadata.items()):
        if isinstance(value, str | int | float) and not key.endswith(_UNHASHED_KEYS):
            digest.update(f"{key} {value!a}".encode())
    for name, source in sorted(options.keywords.get("adapters", {}).items()):
        adapter = open_adapter(source, registry)
        digest.update(f"{name!a} {adapter.metadata.get('adapter.lora.alpha')}".encode())
        for tensor in adapter.tensors.values():
            digest.update(tensor.read(0, tensor.row_count).tobytes())
    return digest.hexdigest()
