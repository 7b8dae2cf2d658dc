"""What a loader finds: metadata, a vocabulary and lazy tensors, under the file's own names."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from inferloom._checkpoint.config import Config
from inferloom._fields import strings
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom.tensor import Tensor

ARCHITECTURE_KEY = "general.architecture"


@attrs.frozen(kw_only=True)
class Vocabulary:
    """Where a tokenizer comes from: GGUF's `tokenizer.*` keys, or a folder or file at `path`."""

    source: str
    metadata: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    path: Path | None = None


@attrs.frozen(kw_only=True)
class Checkpoint:
    """A model's files, opened but not read.

    A Hugging Face folder has `config.json` as its `metadata`, and `folder` set. Everything else,
    and the result of `translate`, uses GGUF's keys and tensor names.
    """

    source: str
    metadata: Mapping[str, Any] = attrs.field(repr=False)
    tensors: Mapping[str, Tensor] = attrs.field(repr=False)
    vocabulary: Vocabulary | None = None
    folder: Path | None = None

    sampling: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    """GGUF's `general.sampling.*` keys, if they lie apart from `metadata`, as in a folder."""

    unsupported: str | None = None
    """Why no architecture may run it, if its loader knows. It can still be listed and tokenize."""

    module_tensors: Mapping[str, Tensor] = attrs.field(factory=dict, repr=False)
    """Those of a sentence-transformers folder's later modules, such as `2_Dense/linear.weight`."""

    adapters: Mapping[str, "Checkpoint"] = attrs.field(factory=dict, repr=False)
    """LoRA adapters that come with the model, for requests to choose by name."""

    fixed_adapter: "Checkpoint | None" = attrs.field(default=None, repr=False)
    """One that is part of the model. Opening merges it."""

    untranslated: "Checkpoint | None" = attrs.field(default=None, repr=False)
    """The folder of which this is a view."""

    @property
    def architecture(self) -> str | None:
        """GGUF's name for the architecture; None until a folder is translated."""
        name = self.metadata.get(ARCHITECTURE_KEY)
        return None if name is None else str(name)

    @property
    def config(self) -> Config:
        """The metadata, with keys given without the architecture's prefix."""
        prefix = f"{self.architecture}." if self.architecture else ""
        return Config(source=self.source, values=self.metadata, prefix=prefix)

    def weights_hash(self) -> str:
        """Hash every weight and the architecture's settings. Stored runs depend on this recipe."""
        digest = hashlib.sha256()
        for key, value in sorted(self.metadata.items()):
            if key.startswith(f"{self.architecture}."):
                digest.update(f"{key} {np.asarray(value).tolist()!a}\n".encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name!a} {tensor.type.name} {list(tensor.shape)}\n".encode())
            for start, stop in tensor.row_ranges():
                digest.update(np.ascontiguousarray(tensor.read(start, stop)).data)
        return digest.hexdigest()

    def translate(
        self,
        architecture: str,
        *,
        settings: Mapping[str, Any],
        names: Mapping[str, str],
        ignore: Iterable[str] = (),
    ) -> "Checkpoint":
        """View this checkpoint under GGUF's keys and tensor names.

        `settings` get the architecture's prefix unless they start with `general.` or
        `tokenizer.`; those that are None are left out. `names` maps regular expressions, which
        must match a whole name less its `.weight` or `.bias`, to their replacements. A tensor that
        matches neither those nor a pattern in `ignore` is an error.
        """
        metadata: dict[str, Any] = {ARCHITECTURE_KEY: architecture}
        for key, value in settings.items():
            if value is not None:
                shared = key.startswith(("general.", "tokenizer."))
                metadata[key if shared else f"{architecture}.{key}"] = value

        ignored = strings(ignore)
        tensors: dict[str, Tensor] = {}
        for name, tensor in self.tensors.items():
            stem, suffix = _split_suffix(name)
            if any(re.fullmatch(rule, name) or re.fullmatch(rule, stem) for rule in ignored):
                continue
            new_name = self._rename(stem, names, architecture) + suffix
            if new_name in tensors:
                raise ModelFileError(f"{self.source} holds two tensors for {new_name!r}.")
            tensors[new_name] = attrs.evolve(tensor, name=new_name)
        return attrs.evolve(self, metadata=metadata, tensors=tensors)

    def with_tensors(self, changes: Mapping[str, Tensor | None]) -> "Checkpoint":
        """Return a view with tensors added or replaced, and those given as None removed."""
        tensors = {
            name: tensor if tensor.name == name else attrs.evolve(tensor, name=name)
            for name, tensor in {**self.tensors, **changes}.items()
            if tensor is not None
        }
        return attrs.evolve(self, tensors=tensors)

    def _rename(self, stem: str, names: Mapping[str, str], architecture: str) -> str:
        for rule, replacement in names.items():
            if match := re.fullmatch(rule, stem):
                return match.expand(replacement)
        raise UnsupportedModel(
            f"{self.source} has the tensor {stem!r}, which the architecture {architecture!r} "
            "does not know. Running without it would give wrong answers."
        )


def _split_suffix(name: str) -> tuple[str, str]:
    stem, dot, last = name.rpartition(".")
    return (stem, dot + last) if dot and last in ("weight", "bias") else (name, "")
