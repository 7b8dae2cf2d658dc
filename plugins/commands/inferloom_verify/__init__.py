"""Registers `verify`, which checks a model against transformers."""

from typing import TYPE_CHECKING

import inferloom
from inferloom.command import Command
from inferloom.registry import Registry

if TYPE_CHECKING:
    import click


@inferloom.hookimpl
def inferloom_commands() -> list[Command]:
    return [Command(name="verify", summary="Check a model against transformers.", build=_build)]


def _build(registry: Registry) -> "click.Command":
    from inferloom_verify._command import build

    return build(registry)
