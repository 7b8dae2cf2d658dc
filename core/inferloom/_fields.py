"""Checks on a plugin's records, for the slips that would otherwise pass in silence."""

import operator
import typing
from collections.abc import Iterable
from typing import Any

from inferloom.errors import PluginError


def is_listed(record: object, field: Any, value: object) -> None:
    """An attrs validator for a field whose type is a `Literal`."""
    allowed = typing.get_args(field.type)
    if value not in allowed:
        raise PluginError(
            f"{type(record).__name__}({field.name}={value!r:.40}) is not one of "
            f"{', '.join(map(repr, allowed))}."
        )


def whole(size: typing.SupportsIndex) -> int:
    """Backends add sizes to uint64 addresses, which one of NumPy's integers would make floats."""
    try:
        return operator.index(size)
    except TypeError:
        raise PluginError(f"A size must be an integer, not {size!r:.40}. Divide with //.") from None


def strings(given: Iterable[str]) -> tuple[str, ...]:
    """`("gpt2")` lacks its comma, and would be searched or walked letter by letter."""
    return (given,) if isinstance(given, str) else tuple(given)
