"""What the translators of decoders and encoders share."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from inferloom import Checkpoint, Config
from inferloom.errors import ModelFileError
from inferloom_files import read_json_object


def translate_sizes(c: Config) -> dict[str, Any]:
    """GGUF's size keys, from transformers' usual names."""
    return {
        "context_length": c.integer("max_position_embeddings"),
        "embedding_length": c.integer("hidden_size"),
        "feed_forward_length": c.integer("intermediate_size"),
        "block_count": c.integer("num_hidden_layers"),
        "attention.head_count": c.integer("num_attention_heads"),
    }


def name_rules(
    own: Mapping[str, str], usual: Mapping[str, str], layer: str, layer_names: Mapping[str, str]
) -> dict[str, str]:
    """Rules for `Checkpoint.translate`, with a family's `own` first, since the first match wins.

    `layer` is the pattern of a layer's prefix, whose one group is the layer's index.
    """
    in_layers = {layer + re.escape(old): rf"blk.\1.{new}" for old, new in layer_names.items()}
    rules = dict(own)
    for pattern, replacement in {**usual, **in_layers}.items():
        rules.setdefault(pattern, replacement)
    return rules


def ignore_rules(own: Iterable[str], usual: Iterable[str]) -> list[str]:
    """Join two lists of patterns. As in `Checkpoint.translate`, a lone string is one pattern."""
    return [*([own] if isinstance(own, str) else own), *usual]


def folder_config(checkpoint: Checkpoint, name: str) -> Config:
    """Read a JSON file beside `config.json`. One that is absent has no settings."""
    if checkpoint.folder is None or not (checkpoint.folder / name).exists():
        return Config(source=name, values={})
    return read_config(checkpoint.folder / name)


def read_config(path: Path) -> Config:
    return Config(source=str(path), values=read_json_object(path, ModelFileError))
