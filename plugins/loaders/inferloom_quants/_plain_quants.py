"""Blocks of 32 values under one scale: Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and MXFP4.

Scales and rounding follow llama.cpp's conventions, so the bytes are the same as its own.
`gguf.quantize` (0.19) gives them too, but takes 1.5 to 2.5 times as long, which `quantize=` would
pay at every start, and lets a scale overflow to infinity.
"""

import numpy as np

from inferloom.arrays import Bytes, Floats
from inferloom_quants._blocks import bit_field, half_field, peaks, reciprocal

# Adding 0.5 itself would carry the last float below a half up to the next whole number.
_ALMOST_HALF = np.nextafter(np.float32(0.5), np.float32(0))
# Halfway between MXFP4's magnitudes, which are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
_MXFP4_BOUNDS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def symmetric_bytes(blocks: Floats) -> list[Bytes]:
    scales = np.abs(blocks).max(axis=0) / 127
    scaled = blocks * reciprocal(scales)
    scaled += np.copysign(_ALMOST_HALF, scaled)
    return [half_field(scales), scaled.astype(np.int8).view(np.uint8)]


def symmetric(blocks: Floats, *, bits: int) -> list[Bytes]:
    middle = 1 << bits - 1
    # There is one more level below zero than above, and the peak gets it.
    scales = peaks(blocks) / np.float32(-middle)
    return [
        half_field(scales),
        *_truncated_fields(blocks * reciprocal(scales) + (middle + 0.5), bits),
    ]


def asymmetric(blocks: Floats, *, bits: int) -> list[Bytes]:
    lowest = blocks.min(axis=0)
    scales = (blocks.max(axis=0) - lowest) / ((1 << bits) - 1)
    levels = (blocks - lowest) * reciprocal(scales) + 0.5
    return [half_field(scales), half_field(lowest), *_truncated_fields(levels, bits)]


def mxfp4(blocks: Floats) -> list[Bytes]:
    """A power of two that brings the peak to between 4 and 8, and a 4-bit float for each value."""
    magnitudes = np.abs(blocks)
    exponents = np.maximum(np.floor(np.log2(magnitudes.max(axis=0))) - 2, -127).astype(np.int32)
    scaled = np.ldexp(magnitudes, -exponents)
    codes = np.zeros(blocks.shape, np.uint8)
    for bound in _MXFP4_BOUNDS:
        codes += scaled > bound
    codes[(blocks < 0) & (codes > 0)] += 8
    return [(exponents + 127).astype(np.uint8)[None], bit_field(codes, width=4, span=16)]


def code_fields(codes: Bytes, bits: int) -> list[Bytes]:
    low = bit_field(codes, width=4, span=16)
    return [bit_field(codes, width=1, span=1, shift=4), low] if bits == 5 else [low]


def _truncated_fields(levels: Floats, bits: int) -> list[Bytes]:
    return code_fields(levels.clip(0, (1 << bits) - 1).astype(np.uint8), bits)
