"""The `serve` command: OpenAI's, Anthropic's and llama-server's HTTP interfaces, and a page."""

from typing import TYPE_CHECKING

import inferloom
from inferloom.command import Command
from inferloom.registry import Registry

if TYPE_CHECKING:
    import click


@inferloom.hookimpl
def inferloom_commands() -> list[Command]:
    summary = "Serve models over HTTP, as OpenAI and llama-server do."
    return [Command(name="serve", summary=summary, build=_build)]


def _build(registry: Registry) -> "click.Command":
    from inferloom_server import _command

    return _command.build(registry)
