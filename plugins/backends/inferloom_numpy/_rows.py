"""The row-wise ops."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from inferloom import ops
from inferloom.arrays import Floats, Ints

# An activation makes several temporaries; at this size they stay in the processor's cache.
_VALUES_PER_BLOCK = 1 << 15


def norm(x: Floats, op: ops.Norm) -> Floats:
    runs = x.reshape(-1, len(op.weight))
    if op.kind == "layer":
        runs = runs - runs.mean(axis=1, keepdims=True)
    normed: Floats = runs / np.sqrt(np.square(runs).mean(axis=1, keepdims=True) + op.eps)
    normed *= op.weight
    if op.bias is not None:
        normed += op.bias
    return normed.reshape(x.shape)


def rope(x: Floats, positions: Ints, op: ops.Rope) -> Floats:
    angles = positions.astype(np.float32)[:, None, None] * op.frequencies
    cos, sin = np.cos(angles) * op.magnitude, np.sin(angles) * op.magnitude
    pairs = len(op.frequencies)
    if op.pairing == "adjacent":
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    heads = x.reshape(len(x), -1, op.head_size)
    rotated = heads.copy()
    rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
    rotated[..., second] = heads[..., first] * sin + heads[..., second] * cos
    return rotated.reshape(x.shape)


def activate(x: Floats, kind: ops.ActivationKind) -> Floats:
    result = np.empty(x.shape, np.float32)
    rows_at_once = max(1, _VALUES_PER_BLOCK // x.shape[1])
    for start in range(0, len(x), rows_at_once):
        result[start : start + rows_at_once] = _ACTIVATIONS[kind](x[start : start + rows_at_once])
    return result


def _erf(x: Floats) -> Floats:
    """Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7; NumPy has no erf."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (
        0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))
    )
    result: Floats = np.copysign(1 - series * np.exp(-x * x), x)
    return result


_ACTIVATIONS: dict[ops.ActivationKind, Callable[[Any], Any]] = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "exp": np.exp,
    "gelu_erf": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: (
        x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    ),
}
