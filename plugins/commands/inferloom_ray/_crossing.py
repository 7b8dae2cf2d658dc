"""How paths and plugins get to a worker, and how failures come back."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from inferloom import InferloomError

Outcome = TypeVar("Outcome")


def caught(function: Callable[[], Outcome]) -> Outcome | InferloomError:
    """An expected failure travels as a value, as Ray would wrap it in a traceback."""
    try:
        return function()
    except InferloomError as error:
        return error


@contextlib.contextmanager
def explained(*others: type[Exception]) -> Iterator[None]:
    from ray.exceptions import RayError

    failures: tuple[type[Exception], ...] = (RayError, ConnectionError, TimeoutError, *others)
    try:
        yield
    except failures as error:
        raise InferloomError(f"Ray failed: {str(error).strip()}") from error


def portable_source(source: str) -> str:
    """Workers have their own working folder."""
    return str(Path(source).absolute()) if Path(source).exists() else source


def portable_plugins(plugins: Iterable[object]) -> list[object]:
    """A plugin that came from a file is loaded from it again, as no worker could import it."""
    return [getattr(plugin, "__file__", plugin) for plugin in plugins]
