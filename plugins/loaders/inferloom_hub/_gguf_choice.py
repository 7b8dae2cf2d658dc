"""Which of a repository's GGUF files is meant: the one that llama.cpp's `-hf` takes."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from inferloom.errors import ModelFileError, suggest
from inferloom_files import part_names

ANY_TYPE = "GGUF"

_DEFAULT_TYPES = ("Q4_K_M", "Q8_0")
_TYPE = re.compile(r"(?<![A-Z0-9])(?:(?:UD-)?[IT]?Q\d(?:_[A-Z0-9]+)*|MXFP4\w*|B?FP?(?:16|32))\b")
_DRAFT = "(?:mtp|dflash|eagle3|dspark)-"
# Image projectors, calibration data and draft heads.
_NO_MODEL = re.compile(rf"mmproj|imatrix\.gguf$|(?:^|/){_DRAFT}", re.IGNORECASE)
_SKIPPED_BY_LLAMA_CPP = re.compile(rf"imatrix|{_DRAFT}")


def gguf_models(names: Collection[str]) -> list[str]:
    """The first file of each model."""
    ggufs = [name for name in names if name.lower().endswith(".gguf")]
    return sorted({part_names(name)[0] for name in ggufs if not _NO_MODEL.search(name)})


def choose_gguf(repository: str, wanted: str, names: Collection[str]) -> str:
    """`wanted` is a file's name, or in any letter case a type or `ANY_TYPE`."""
    if wanted in names and wanted.lower().endswith(".gguf"):
        return wanted
    models = gguf_models(names)
    if not models:
        raise ModelFileError(
            f"{repository} holds no GGUF file. Load it as plain {repository}, and use quantize= "
            "to get a smaller type."
        )
    if matches := _matches(wanted, models):
        return matches[0]
    choices = _choices(models)
    raise ModelFileError(
        f"{repository} has no {wanted!r} file.{suggest(wanted.upper(), choices)} "
        f"It has: {', '.join(choices)}."
    )


def is_first_choice(name: str) -> bool:
    return _has_tag(name, _DEFAULT_TYPES[0])


def _matches(wanted: str, models: list[str]) -> list[str]:
    """llama.cpp's choice comes first. Where it has none, a looser reading of the names may."""
    usual = [name for name in models if not _SKIPPED_BY_LLAMA_CPP.search(PurePosixPath(name).name)]
    is_any = wanted.upper() == ANY_TYPE
    tags = _DEFAULT_TYPES if is_any else (wanted,)
    strict = [name for tag in tags for name in usual if _has_tag(name, tag)]
    pool = usual if is_any else models
    loose = [name for tag in tags for name in pool if type_of(name) == _canonical_type(tag)]
    # Before any model at all, which may be the largest, comes a default type spelled otherwise.
    return strict + loose + (usual + models if is_any else [])


def _has_tag(name: str, tag: str) -> bool:
    return re.search(rf"(?:^|[-./]){re.escape(tag)}[.-]", name, re.IGNORECASE) is not None


def _canonical_type(type_name: str) -> str:
    return re.sub("^FP", "F", type_name.upper())


def type_of(name: str) -> str | None:
    found = _TYPE.findall(name.upper())
    return _canonical_type(found[-1]) if found else None


def _choices(models: list[str]) -> list[str]:
    """What to write after the colon for each model: its type, if that is enough."""
    types = [type_of(name) for name in models]
    return [
        kind if kind and types.count(kind) == 1 else name
        for name, kind in zip(models, types, strict=True)
    ]
