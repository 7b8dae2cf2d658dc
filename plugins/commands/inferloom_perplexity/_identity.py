"""What a checkpoint has to have in common with the run that resumes it."""

import hashlib
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from inferloom import Checkpoint, sources
from inferloom.errors import different_settings
from inferloom.registry import discover
from inferloom_perplexity._protocol import Chunks


@attrs.frozen(kw_only=True)
class Identity:
    """Hashes of the weights, the text and its ids, and the settings by their names."""

    model: str
    text: str
    ids: str
    settings: Mapping[str, Any]

    def difference(self, earlier: "Identity") -> str | None:
        if self.model != earlier.model:
            return "a different model"
        if self.text != earlier.text:
            return "a different text"
        if changes := different_settings(earlier.settings, self.settings):
            return changes
        return "a different tokenizer" if self.ids != earlier.ids else None


def open_weights(source: sources.Source, load_options: Mapping[str, Any]) -> Checkpoint:
    """The model as it is stored, before any `quantize`."""
    return sources.open_checkpoint(
        source,
        discover(load_options.get("plugins", ())),
        overrides=load_options.get("overrides"),
        progress=load_options.get("progress"),
    )


def weights_hash(checkpoint: Checkpoint) -> str:
    """Covers every weight and the architecture's settings, but not the model's name or place."""
    digest = hashlib.sha256()
    for key, value in sorted(checkpoint.metadata.items()):
        if key.startswith(f"{checkpoint.architecture}."):
            digest.update(f"{key} {np.asarray(value).tolist()!a}\n".encode())
    for name, tensor in sorted(checkpoint.tensors.items()):
        digest.update(f"{name!a} {tensor.type.name} {list(tensor.shape)}\n".encode())
        for start, stop in tensor.row_ranges():
            digest.update(np.ascontiguousarray(tensor.read(start, stop)).data)
    return digest.hexdigest()


def model_settings(load_options: Mapping[str, Any]) -> dict[str, Any]:
    """Those options of `load` that change a model's answers, each in one spelling."""
    quantize = load_options.get("quantize")
    return {
        "backend": load_options.get("backend", "auto"),
        "quantize": quantize and quantize.upper(),
        "cache_type_k": load_options.get("cache_type_k", "f16").lower(),
        "cache_type_v": load_options.get("cache_type_v", "f16").lower(),
    }


def identity(weights: str, load_options: Mapping[str, Any], chunks: Chunks) -> Identity:
    return Identity(
        model=weights,
        text=chunks.text.sha256,
        ids=chunks.text.ids_sha256,
        settings=chunks.method.settings | model_settings(load_options),
    )
