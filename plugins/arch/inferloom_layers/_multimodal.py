"""The text model inside a multimodal folder."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from inferloom import Checkpoint, Tensor
from inferloom_layers._head_huggingface import HEAD_SETTINGS


def select_text_model(
    checkpoint: Checkpoint,
    *,
    towers: Iterable[str],
    defaults: Mapping[str, Any] = {},
    tied: bool = False,
    moved: Mapping[str, str] = {},
) -> Checkpoint:
    """View a folder as if its text model had been saved alone, which it may have been.

    `towers` name the modules to leave out. `defaults` stand in for absent keys but not for null
    ones, since a null can switch something off. `tied` is the default of the whole model's
    `tie_word_embeddings`. `moved` gives modules other names.
    """
    c = checkpoint.config
    c.section("text_config")  # which checks that it is an object
    config = {**defaults, **c.get("text_config", c.values)}
    if "Classification" in str(c.get("architectures")):
        config |= {key: c.get(key) for key in HEAD_SETTINGS}
    if c.flag("tie_word_embeddings", tied):
        config["tie_word_embeddings"] = True
    tensors = _TextTensors(checkpoint.tensors, towers, moved)
    return attrs.evolve(checkpoint, metadata=config, tensors=tensors)


class _TextTensors(Mapping[str, Tensor]):
    """Lazy, so that a family can refuse a hub model's settings before its weights are fetched."""

    def __init__(
        self, whole: Mapping[str, Tensor], towers: Iterable[str], moved: Mapping[str, str]
    ):
        self._moved = moved
        self._whole = whole
        self._left_out = tuple(f"{tower}." for tower in towers)

    @functools.cached_property
    def _kept(self) -> dict[str, Tensor]:
        return {
            self._renamed(name): tensor
            for name, tensor in self._whole.items()
            if not name.removeprefix("model.").startswith(self._left_out)
        }

    def _renamed(self, name: str) -> str:
        for old, new in self._moved.items():
            if (inner := name.removeprefix("model.")).startswith(f"{old}."):
                return new + inner.removeprefix(old)
        return name.replace("language_model.", "")

    def __getitem__(self, name: str) -> Tensor:
        return self._kept[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)
