"""The everyday commands."""

import functools
import importlib
from typing import TYPE_CHECKING

import inferloom
from inferloom.command import Command
from inferloom.registry import Registry

if TYPE_CHECKING:
    import click

_SUMMARIES = {
    "generate": "Continue a prompt, or translate or summarize it.",
    "chat": "Talk to a model through its chat template.",
    "embed": "Turn texts into vectors.",
    "rerank": "Order documents by how well they answer a query.",
    "classify": "Label texts, or find the entities in them.",
    "tokenize": "Show the tokens of a text, or the text of tokens.",
    "info": "Describe a model without loading its weights.",
    "plugins": "List the plugins and what each provides.",
    "bench": "Measure prefill and decode speed.",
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
