"""What a command plugin registers."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    import click

    from inferloom.registry import Registry

__all__ = ["Command"]


@attrs.frozen(kw_only=True)
class Command:
    name: str

    summary: str
    """One line for the list of commands."""

    build: Callable[["Registry"], "click.Command"]
    """Called only when the command is used, so heavy imports belong inside it."""
