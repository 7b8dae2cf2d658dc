"""GGUF files: the loader, and the `convert` command that writes them."""

import inferloom
from inferloom.loader import Loader
from inferloom_gguf import _loader


@inferloom.hookimpl
def inferloom_loaders() -> list[Loader]:
    return [
        Loader(name="gguf", description="a GGUF file", accepts=_loader.accepts, load=_loader.load)
    ]
