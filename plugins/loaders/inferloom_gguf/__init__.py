"""GGUF files: the loader, and the `convert` command that writes them."""

from typing import TYPE_CHECKING

import inferloom
from inferloom.command import Command
from inferloom.loader import Loader
from inferloom.registry import Registry
from inferloom_gguf import _loader

if TYPE_CHECKING:
    import click

    from inferloom_gguf._saving import save_model
else:

    def __getattr__(name: str) -> object:
        """Import on first use, since every start of inferloom imports this module."""
        if name != "save_model":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from inferloom_gguf._saving import save_model

        return save_model


__all__ = ["save_model"]


@inferloom.hookimpl
def inferloom_loaders() -> list[Loader]:
    return [
        Loader(name="gguf", description="a GGUF file", accepts=_loader.accepts, load=_loader.load)
    ]


@inferloom.hookimpl
def inferloom_commands() -> list[Command]:
    return [Command(name="convert", summary="Write a model as a GGUF file.", build=_build_convert)]


def _build_convert(registry: Registry) -> "click.Command":
    from inferloom_gguf._convert import build

    return build(registry)
