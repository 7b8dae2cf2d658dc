"""The sampling settings of a folder's generation_config.json, under GGUF's keys."""

from pathlib import Path
from typing import Any

from inferloom.errors import ModelFileError
from inferloom_files import read_json_object

_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def sampling_keys(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    given = read_json_object(path, ModelFileError) if path.is_file() else {}
    found = {key: given[name] for name, key in _KEYS.items() if given.get(name) is not None}
    if given.get("do_sample") is False:
        found["temp"] = 0.0
    if found.get("penalty_repeat", 1) != 1:
        found["penalty_last_n"] = -1  # transformers looks at the whole sequence
    return {f"general.sampling.{key}": value for key, value in found.items()}
