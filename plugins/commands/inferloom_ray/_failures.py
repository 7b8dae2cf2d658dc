"""How failures come back from a worker, and from Ray itself."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from inferloom import InferloomError

Result = TypeVar("Result")


def caught(function: Callable[[], Result]) -> Result | InferloomError:
    """Return an expected failure as a value. Raised, Ray would wrap it in a traceback."""
    try:
        return function()
    except InferloomError as error:
        return error


@contextlib.contextmanager
def explained(*others: type[Exception]) -> Iterator[None]:
    """Turn Ray's errors, and `others`, into an `InferloomError`."""
    from ray.exceptions import RayError

    failures: tuple[type[Exception], ...] = (RayError, ConnectionError, TimeoutError, *others)
    try:
        yield
    except failures as error:
        raise InferloomError(f"Ray failed: {str(error).strip()}") from error
