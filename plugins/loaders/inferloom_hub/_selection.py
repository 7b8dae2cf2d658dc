"""Picks, from all the files of a repository, those that a model needs."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeAlias

from inferloom.errors import ModelFileError, suggest
from inferloom_files import part_names
from inferloom_safetensors import list_weight_files

Fetch: TypeAlias = Callable[[Collection[str]], Path]
"""Makes sure that some files are on disk, and returns the folder that holds them."""

_SETTINGS = re.compile(
    r"(config|generation_config|modules|sentence_\w+_config|config_sentence_transformers"
    r"|\d+_\w+/config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab"
    r"|chat_template)\.json|(vocab|merges)\.txt|chat_template\.jinja|[^/]+\.(model|tiktoken)"
)
_TYPE = re.compile(r"(?<![A-Z0-9])(?:(?:UD-)?[IT]?Q\d(?:_[A-Z0-9]+)*|MXFP4\w*|B?FP?(?:16|32))\b")


def fetch_folder(
    repository: str, names: Collection[str], fetch: Fetch, vocabulary_only: bool
) -> Path:
    settings = [name for name in names if _SETTINGS.fullmatch(name)]
    ggufs = _gguf_models(names)
    has_safetensors = any(name.endswith(".safetensors") and "/" not in name for name in names)
    if ggufs and not (has_safetensors and "config.json" in names):
        choices = _choices(ggufs)
        raise ModelFileError(
            f"{repository} holds GGUF files. Name the one that you want, as in "
            f"{repository}:{'Q4_K_M' if 'Q4_K_M' in choices else choices[0]}. "
            f"It has: {', '.join(choices)}."
        )
    if vocabulary_only:
        if not settings:
            raise ModelFileError(f"{repository} holds no tokenizer files.")
        return fetch(settings)

    def fetch_with_settings(needed: list[str]) -> Path:
        return fetch(dict.fromkeys([*settings, *needed]))

    return fetch(list_weight_files(repository, names, fetch_with_settings))


def fetch_gguf(
    repository: str, wanted: str, names: Collection[str], fetch: Fetch, vocabulary_only: bool
) -> Path:
    """`wanted` is a type, in any letter case, or a file's name."""
    models = _gguf_models(names)
    if not models:
        raise ModelFileError(
            f"{repository} holds no GGUF file. Leave out ':{wanted}', and use quantize= to get "
            "a smaller type."
        )
    matches = [
        name for name in models if name == wanted or _type_of(name) == _canonical_type(wanted)
    ]
    if len(matches) > 1:
        raise ModelFileError(
            f"{repository} has several {wanted} files. Name one after the colon: "
            f"{', '.join(matches)}."
        )
    if not matches:
        choices = _choices(models)
        raise ModelFileError(
            f"{repository} has no {wanted!r} file.{suggest(wanted.upper(), choices)} "
            f"It has: {', '.join(choices)}."
        )
    parts = part_names(matches[0])
    return fetch(parts[:1] if vocabulary_only else parts) / parts[0]


def _gguf_models(names: Collection[str]) -> list[str]:
    """The first file of each model. Image projectors and calibration data are not models."""
    ggufs = [name for name in names if name.lower().endswith(".gguf")]
    models = [name for name in ggufs if not re.search(r"mmproj|imatrix\.gguf$", name.lower())]
    return sorted({part_names(name)[0] for name in models})


def _canonical_type(type_name: str) -> str:
    return re.sub("^FP", "F", type_name.upper())


def _type_of(name: str) -> str | None:
    found = _TYPE.findall(name.upper())
    return _canonical_type(found[-1]) if found else None


def _choices(models: list[str]) -> list[str]:
    """What to write after the colon for each model: its type, if that is enough."""
    types = [_type_of(name) for name in models]
    return [
        kind if kind and types.count(kind) == 1 else name
        for name, kind in zip(models, types, strict=True)
    ]
