"""Hugging Face folders with safetensors weights, and tokenizer files on their own."""

import inferloom
from inferloom.loader import Loader
from inferloom_safetensors import _folder, _lone_file
from inferloom_safetensors._layout import CONFIG, INDEX, check_config, choose_weights, index_shards

__all__ = ["CONFIG", "INDEX", "check_config", "choose_weights", "index_shards"]


@inferloom.hookimpl
def inferloom_loaders() -> list[Loader]:
    return [
        Loader(
            name="safetensors",
            description="a Hugging Face folder",
            accepts=_folder.accepts,
            load=_folder.load,
            priority=-1,  # it takes any folder, so loaders that know theirs come first
        ),
        Loader(
            name="tokenizer-file",
            description="a tokenizer file (for tokenizing only)",
            accepts=_lone_file.accepts,
            load=_lone_file.load,
            priority=-2,
        ),
    ]
