"""Perplexity and comparisons of quantizations, as commands and as functions."""

import functools
import importlib
from typing import TYPE_CHECKING

import inferloom
from inferloom.command import Command
from inferloom.registry import Registry

if TYPE_CHECKING:
    import click

    from inferloom_perplexity._compare import compare
    from inferloom_perplexity._perplexity import perplexity
else:

    def __getattr__(name: str) -> object:
        """Import on first use, since every start of inferloom imports this module."""
        if name not in ("compare", "perplexity"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}._{name}"), name)


__all__ = ["compare", "perplexity"]

_SUMMARIES = {
    "perplexity": "Measure how well a model predicts a text.",
    "compare": "Weigh quantizations against their base model.",
}


@inferloom.hookimpl
def inferloom_commands() -> list[Command]:
    return [
        Command(name=name, summary=summary, build=functools.partial(_build, f"_{name}_command"))
        for name, summary in _SUMMARIES.items()
    ]


def _build(module: str, registry: Registry) -> "click.Command":
    command: click.Command = importlib.import_module(f"{__name__}.{module}").build(registry)
    return command
