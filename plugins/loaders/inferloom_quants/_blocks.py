"""What the block quantizers share.

They hold each block as a column, `[values, blocks]`, and return its bytes as a column too. NumPy
then works along rows thousands long, whereas with rows of 32 its overhead would dominate.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from inferloom.arrays import Bytes, Floats
from inferloom_quants._floats import require_finite, to_half

BlockQuantizer: TypeAlias = Callable[[Floats], list[Bytes]]
"""Turns blocks into their fields, in the order in which they are stored."""

VALUES_AT_ONCE = 1 << 18  # on Zen 3, a quarter of this takes the K-quants 1.5 times as long
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def quantize_blocks(
    quantize: BlockQuantizer, block_size: int, block_bytes: int, values: Floats
) -> Bytes:
    blocks = np.asarray(values, np.float32).reshape(-1, block_size)
    stored = np.empty((len(blocks), block_bytes), np.uint8)
    step = VALUES_AT_ONCE // block_size
    # Overflow needs no warning: `to_half` refuses the scale of any block in which it happens.
    with np.errstate(all="ignore"):
        for start in range(0, len(blocks), step):
            columns = np.ascontiguousarray(blocks[start : start + step].T)
            require_finite(columns)
            stored[start : start + step] = np.concatenate(quantize(columns)).T
    return stored.reshape(len(values), values.shape[1] // block_size * block_bytes)


def peaks(columns: Floats) -> Floats:
    """Each column's value of the largest magnitude, with its sign; of two such, the first."""
    highest, lowest = columns.max(axis=0), columns.min(axis=0)
    found: Floats = np.where(highest < -lowest, lowest, highest)
    (ties,) = np.nonzero(highest == -lowest)
    found[ties] = columns[np.abs(columns[:, ties]).argmax(axis=0), ties]
    return found


def reciprocal(scales: Floats) -> Floats:
    """1 / scale, but 0 for a scale that is 0 or subnormal."""
    return np.where(np.abs(scales) < _SMALLEST_NORMAL, 0, 1 / scales)


def half_field(values: Floats) -> Bytes:
    return to_half(values).view(np.uint8).reshape(-1, 2).T


def bit_field(codes: Bytes, *, width: int, span: int, shift: int = 0) -> Bytes:
    """Pack `width` bits of each code, from bit `shift` up.

    `span` codes in a row go into the low bits of as many bytes, the next `span` into the bits
    above those, and so on until the bytes are full.
    """
    layers = (codes >> shift & (1 << width) - 1).reshape(-1, 8 // width, span, codes.shape[1])
    packed = layers[:, 0]
    for layer in range(1, 8 // width):
        packed |= layers[:, layer] * (1 << layer * width)
    return np.asarray(packed, np.uint8).reshape(-1, codes.shape[1])
