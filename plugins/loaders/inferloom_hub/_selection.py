"""Picks, from all the files of a repository, those that a model needs."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeAlias

import attrs

from inferloom.errors import ModelFileError
from inferloom_files import part_names
from inferloom_hub._gguf_choice import ANY_TYPE, choose_gguf, gguf_models, is_first_choice
from inferloom_safetensors import list_weight_files

Fetch: TypeAlias = Callable[[Collection[str]], Path]
"""Makes sure that some files are on disk, and returns the folder that holds them."""

Check: TypeAlias = Callable[[Path, Collection[str]], None]
"""May refuse the model that will be at a path, before these files of its weights are fetched."""

_SETTINGS = re.compile(
    r"(config|generation_config|modules|sentence_\w+_config|config_sentence_transformers"
    r"|\d+_\w+/config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab"
    r"|chat_template)\.json|(vocab|merges)\.txt|[^/]+\.(model|tiktoken|spm)"
    r"|(chat_template|additional_chat_templates/(default|tool_use))\.jinja"
)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_MORE_WEIGHTS = re.compile(r"[1-9]\d*_\w+/model\.safetensors")


@attrs.frozen
class Selection:
    repository: str

    wanted: str
    """What follows the colon, if anything."""

    vocabulary_only: bool
    adapter_only: bool = False

    def fetch(self, names: Collection[str], fetch: Fetch, check: Check) -> Path:
        """Fetch the model's files, and return the path to open."""
        subfolder = f"{self.wanted}/" if self.wanted else ""
        adapter = [subfolder + name for name in _ADAPTER_FILES]
        if self.adapter_only and adapter[0] in names:
            return fetch([name for name in adapter if name in names]) / subfolder
        if self.adapter_only and (not gguf_models(names) or "config.json" in names):
            raise ModelFileError(
                f"{self.repository} holds no LoRA adapter: it has no {adapter[0]}."
            )
        has_safetensors = any(name.endswith(".safetensors") and "/" not in name for name in names)
        is_folder = has_safetensors and "config.json" in names
        if self.wanted or (gguf_models(names) and not is_folder):
            return self._fetch_gguf(names, fetch, check)
        return self._fetch_folder(names, fetch, check)

    def is_settled_by(self, found: Path) -> bool:
        """Whether this find among only some of the files makes the hub's full list needless.

        A GGUF's name tells whether all its parts are there. A folder may lack a file, such as its
        pooling settings, and a default type may have a better one beside it.
        """
        if found.is_dir():
            return False
        return is_first_choice(found.name) if self.wanted.upper() == ANY_TYPE else bool(self.wanted)

    def _fetch_folder(self, names: Collection[str], fetch: Fetch, check: Check) -> Path:
        settings = [name for name in names if _SETTINGS.fullmatch(name)]
        if self.vocabulary_only:
            if not settings:
                raise ModelFileError(f"{self.repository} holds no tokenizer files.")
            return fetch(settings)

        def fetch_with_settings(needed: list[str]) -> Path:
            return fetch(dict.fromkeys([*settings, *needed]))

        weights = list_weight_files(self.repository, names, fetch_with_settings)
        weights += (
            name for name in names if name in _ADAPTER_FILES or _MORE_WEIGHTS.fullmatch(name)
        )
        check(fetch(()), weights)
        return fetch(weights)

    def _fetch_gguf(self, names: Collection[str], fetch: Fetch, check: Check) -> Path:
        parts = part_names(choose_gguf(self.repository, self.wanted or ANY_TYPE, names))
        needed = parts[:1] if self.vocabulary_only else parts
        path = fetch(()) / parts[0]
        check(path, needed)
        fetch(needed)
        return path
