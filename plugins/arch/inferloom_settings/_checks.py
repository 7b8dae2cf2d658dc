"""Checked readers for the kinds of value that `Config` has none for."""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from inferloom import Config
from inferloom.errors import ModelFileError, UnsupportedModel

T = TypeVar("T")


def unsupported(c: Config, key: str, why: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"{c.source} sets {c.prefix + key!r} to {c.get(key)!r:.80}, which is not supported: {why}."
    )


def choice(c: Config, key: str, options: Iterable[T], default: T) -> T:
    """Read a setting of which only some values are implemented."""
    value, known = c.get(key, default), list(options)
    if isinstance(value, np.ndarray) or value not in known:
        raise unsupported(c, key, f"it must be {' or '.join(map(repr, known))}")
    return known[known.index(value)]


def flag(c: Config, key: str, default: bool) -> bool:
    return choice(c, key, (True, False), default)


def positive(c: Config, key: str, default: float | None = None) -> float:
    if (value := c.number(key, default)) <= 0:
        raise _wrong(c, key, "above 0")
    return value


def numbers(c: Config, key: str) -> list[float]:
    values: Any = c.get(key)
    is_list = isinstance(values, list | tuple | np.ndarray) and len(values) > 0
    if not is_list or not all(isinstance(x, int | float | np.generic) for x in values):
        raise _wrong(c, key, "a list of numbers")
    return [float(x) for x in values]


def section(c: Config, key: str) -> Config:
    """Read a nested object, which may be absent."""
    values = c.get(key, {})
    if not isinstance(values, dict):
        raise _wrong(c, key, "an object")
    prefix = f"{c.prefix}{key}."
    nested = {prefix + name: value for name, value in values.items()}
    return Config(source=c.source, values=nested, prefix=prefix)


def _wrong(c: Config, key: str, expected: str) -> ModelFileError:
    return ModelFileError(
        f"{c.source}: {c.prefix + key!r} is {c.get(key)!r:.80}, but must be {expected}."
    )
