"""The everyday commands, and the flags and loading that other commands share with them."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

import inferloom
from inferloom.command import Command
from inferloom.registry import Registry

if TYPE_CHECKING:
    import click

    from inferloom_commands._flags import bundle, command, json_flag
    from inferloom_commands._generation_flags import generation_flags
    from inferloom_commands._model import (
        ModelOptions,
        chat_template_flag,
        download_bar,
        load_model,
        many_model_flags,
        model_flags,
        override_flag,
        running_flags,
    )
    from inferloom_commands._norms import normalized
    from inferloom_commands._output import note, print_json, print_line, progress_bar, table
    from inferloom_commands._ray import load_anywhere, ray_flags
    from inferloom_commands._text import standard_input

__all__ = [
    "ModelOptions",
    "bundle",
    "chat_template_flag",
    "command",
    "download_bar",
    "generation_flags",
    "json_flag",
    "load_anywhere",
    "load_model",
    "many_model_flags",
    "model_flags",
    "normalized",
    "note",
    "override_flag",
    "print_json",
    "print_line",
    "progress_bar",
    "ray_flags",
    "running_flags",
    "standard_input",
    "table",
]

_SUMMARIES = {
    "generate": "Continue a prompt, or translate with T5.",
    "chat": "Talk to a model through its chat template.",
    "embed": "Turn texts into vectors.",
    "rerank": "Order documents by how well they answer a query.",
    "tokenize": "Show the tokens of a text, or the text of tokens.",
    "info": "Describe a model without loading its weights.",
    "plugins": "List the plugins and what each provides.",
    "bench": "Measure prompt and decode speed.",
}


@inferloom.hookimpl
def inferloom_commands() -> list[Command]:
    return [
        Command(name=name, summary=summary, build=functools.partial(_build, name))
        for name, summary in _SUMMARIES.items()
    ]


def _build(name: str, registry: Registry) -> "click.Command":
    built: click.Command = importlib.import_module(f"{__name__}._{name}").build(registry)
    return built


def __getattr__(name: str) -> Any:
    """Import the shared names on first use, as they bring click with them."""
    if name in __all__:
        for module_name in (
            "_norms",
            "_flags",
            "_output",
            "_text",
            "_model",
            "_generation_flags",
            "_ray",
        ):
            module = importlib.import_module(f"{__name__}.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
