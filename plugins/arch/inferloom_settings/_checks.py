"""Checked readers for the kinds of value that `Config` has none for."""

from typing import Any

import numpy as np

from inferloom import Config
from inferloom.errors import UnsupportedModel


def unsupported(c: Config, key: str, why: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"{c.source} sets {c.prefix + key!r} to {c.get(key)!r:.80}, which is not supported: {why}."
    )


def positive(c: Config, key: str, default: float | None = None) -> float:
    if (value := c.number(key, default)) <= 0:
        raise c.wrong(key, "above 0")
    return value


def numbers(c: Config, key: str) -> list[float]:
    values: Any = c.get(key)
    is_list = isinstance(values, list | tuple | np.ndarray) and len(values) > 0
    if not is_list or not all(isinstance(x, int | float | np.generic) for x in values):
        raise c.wrong(key, "a list of numbers")
    return [float(x) for x in values]
