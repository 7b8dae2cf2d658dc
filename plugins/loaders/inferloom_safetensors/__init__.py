"""Hugging Face folders with safetensors weights, and tokenizer files on their own."""

import inferloom
from inferloom.loader import Loader
from inferloom_safetensors import _folder, _lone_file
from inferloom_safetensors._layout import list_weight_files

__all__ = ["list_weight_files"]


@inferloom.hookimpl
def inferloom_loaders() -> list[Loader]:
    return [
        Loader(
            name="safetensors",
            description="a Hugging Face folder",
            accepts=_folder.accepts,
            load=_folder.load,
            priority=-1,  # it accepts any folder, so more specific loaders come first
        ),
        Loader(
            name="tokenizer-file",
            description="a tokenizer file (for tokenizing only)",
            accepts=_lone_file.accepts,
            load=_lone_file.load,
            priority=-2,
        ),
    ]
