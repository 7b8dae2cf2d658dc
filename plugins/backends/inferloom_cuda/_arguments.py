"""Gives a kernel's arguments the widths and the layout that it declares."""

import functools
from typing import Any

import numpy as np


def as_kernel_argument(argument: Any) -> Any:
    """CuPy would pass Python's numbers as 64 bits. It passes an array of one struct by value."""
    kind = _kind_of(argument)
    return np.array([argument], _struct(kind)) if isinstance(kind, tuple) else kind(argument)


def _kind_of(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_kind_of, argument))
    if isinstance(argument, np.uint64):
        return np.uint64
    return np.float32 if isinstance(argument, float) else np.int32


@functools.cache
def _struct(kinds: tuple[Any, ...]) -> np.dtype[Any]:
    members = [_struct(kind) if isinstance(kind, tuple) else kind for kind in kinds]
    return np.dtype([(f"m{index}", each) for index, each in enumerate(members)], align=True)
