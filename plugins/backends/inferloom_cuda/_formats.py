"""The weight types that have kernels, and how each is laid out for them."""

import numpy as np

from inferloom.arrays import Bytes
from inferloom.tensor import WeightType
from inferloom_cuda._sources import Module

_FLOAT_TYPES = ("F32", "F16", "BF16", "F8_E4M3")
# The byte of a block at which its body starts. block_formats.cuh says what that is.
_BODY_STARTS = {
    **dict.fromkeys(("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ1_M", "TQ1_0", "TQ2_0"), 0),
    **dict.fromkeys(("Q1_0", "Q2_0", "Q4_0", "Q8_0", "IQ4_NL"), 2),
    **dict.fromkeys(("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), 2),
    **{"MXFP4": 1, "NVFP4": 4, "Q4_1": 4, "Q5_0": 6, "Q5_1": 8, "IQ4_XS": 8},
}
KNOWN_TYPES = (*_FLOAT_TYPES, *_BODY_STARTS)
FALLBACK_TYPE = "F16"

PLAIN_WARPS, SEVERAL_PAIRS = 4, 8
VECTOR_WARPS, VECTOR_BLOCKS_PER_MULTIPROCESSOR = 6, 2  # more warps would spill registers
MOST_VECTOR_COLUMNS = 32_768  # as int8, they must fit 48 KiB of shared memory
TENSOR_WARPS, TWINS_PER_WARP, STAGE = 4, 16, 128
NARROW_TILE, WIDE_TILE = 16, 64
TILES_PER_MULTIPROCESSOR = {NARROW_TILE: 3, WIDE_TILE: 2}


def plain_kernels(type_name: str) -> Module:
    return _module("matrix.cu", type_name, WARPS=PLAIN_WARPS, SEVERAL_PAIRS=SEVERAL_PAIRS)


def vector_kernels(type_name: str) -> Module:
    """For block types only."""
    return _module(
        "vector_product.cu",
        type_name,
        WARPS=VECTOR_WARPS,
        BLOCKS_PER_MULTIPROCESSOR=VECTOR_BLOCKS_PER_MULTIPROCESSOR,
        MOST_COLUMNS=MOST_VECTOR_COLUMNS,
    )


def tensor_kernels(type_name: str) -> Module:
    return _module(
        "tensor_product.cu",
        type_name,
        WARPS=TENSOR_WARPS,
        TWINS_PER_WARP=TWINS_PER_WARP,
        STAGE=STAGE,
        NARROW_TILE=NARROW_TILE,
        WIDE_TILE=WIDE_TILE,
        NARROW_TILES_PER_MULTIPROCESSOR=TILES_PER_MULTIPROCESSOR[NARROW_TILE],
        WIDE_TILES_PER_MULTIPROCESSOR=TILES_PER_MULTIPROCESSOR[WIDE_TILE],
    )


def is_block_type(type_name: str) -> bool:
    return type_name not in _FLOAT_TYPES


def rearranged(stored: Bytes, weight_type: WeightType, row_bytes: int) -> Bytes:
    """Put each row's bodies before its remainders, and pad it to `row_bytes`."""
    parts = [stored]
    if is_block_type(weight_type.name):
        blocks = stored.reshape(len(stored), -1, weight_type.block_bytes)
        start = _BODY_STARTS[weight_type.name]
        before, body, after = np.split(blocks, [start, start + blocks.shape[2] // 16 * 16], axis=2)
        remainder = np.concatenate([before, after], axis=2)
        parts = [body.reshape(len(stored), -1), remainder.reshape(len(stored), -1)]
    padding = np.zeros((len(stored), row_bytes - stored.shape[1]), np.uint8)
    return np.concatenate([*parts, padding], axis=1)


def _module(file: str, type_name: str, **sizes: int) -> Module:
    header = "quantized_weights.cuh" if is_block_type(type_name) else "float_weights.cuh"
    return Module(file, (("FORMAT", type_name), *sizes.items()), header)
