"""Turns whatever goes wrong in a plugin's code into an error that names it."""

from collections.abc import Callable
from typing import Any, TypeVar

from inferloom.errors import InferloomError, PluginError

Returned = TypeVar("Returned")


def guarded(kind: str, name: str, function: Callable[..., Returned], *arguments: Any) -> Returned:
    try:
        return function(*arguments)
    except (InferloomError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(f"The {kind} {name!r} failed: {error!r:.300}") from error
