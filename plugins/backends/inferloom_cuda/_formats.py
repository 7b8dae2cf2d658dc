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

TILING = {
    "WARPS_PER_BLOCK": 4,
    "ROWS_PER_WARP": 2,
    "TOKENS_PER_WARP": 8,
    "ROWS_PER_THREAD": 2,
    "PAIRS_PER_TILE": 16,
}


def matrix_kernels(type_name: str) -> Module:
    file = "float_matrix.cu" if type_name in _FLOAT_TYPES else "quantized_matrix.cu"
    return Module(file, (("FORMAT", type_name), *TILING.items()))


def takes_int8(weight_type: WeightType) -> bool:
    return weight_type.name not in _FLOAT_TYPES


def rearranged(stored: Bytes, weight_type: WeightType, row_bytes: int) -> Bytes:
    """Put each row's bodies before its remainders, and pad it to `row_bytes`."""
    parts = [stored]
    if takes_int8(weight_type):
        blocks = stored.reshape(len(stored), -1, weight_type.block_bytes)
        start = _BODY_STARTS[weight_type.name]
        before, body, after = np.split(blocks, [start, start + blocks.shape[2] // 16 * 16], axis=2)
        remainder = np.concatenate([before, after], axis=2)
        parts = [body.reshape(len(stored), -1), remainder.reshape(len(stored), -1)]
    padding = np.zeros((len(stored), row_bytes - stored.shape[1]), np.uint8)
    return np.concatenate([*parts, padding], axis=1)
