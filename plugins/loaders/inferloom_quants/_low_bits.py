"""Reads Q1_0 and Q2_0, which `gguf` (0.19) cannot."""

import numpy as np

from inferloom.arrays import Bytes, Floats


def dequantize(raw: Bytes, *, levels: tuple[int, ...]) -> Floats:
    """A block is a float16 scale and 16 bytes of indices into `levels`, lowest bits first."""
    bits = len(levels).bit_length() - 1
    indices = np.arange(256)[:, None] >> np.arange(0, 8, bits) & len(levels) - 1
    levels_of_byte = np.array(levels, np.float32)[indices]
    blocks = np.ascontiguousarray(raw).reshape(-1, 18)
    values: Floats = levels_of_byte[blocks[:, 2:]]
    values *= blocks[:, :2].view(np.float16)[..., None]
    return values.reshape(len(raw), raw.shape[1] // 18 * 128 // bits)
