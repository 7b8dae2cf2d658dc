"""The weight types, written out here because importing `gguf` would slow every start."""

from functools import partial

import numpy as np

from inferloom.arrays import Bytes, Floats
from inferloom.tensor import F32, WeightType
from inferloom_quants import _floats, _low_bits, _plain_quants
from inferloom_quants._blocks import BlockQuantizer, quantize_blocks
from inferloom_quants._schemes import SCHEMES

# Name, GGUF's id, values in a block, bytes in a block, and how a block is made.
_BLOCK_TYPES: tuple[tuple[str, int, int, int, BlockQuantizer | None], ...] = (
    ("Q4_0", 2, 32, 18, partial(_plain_quants.symmetric, bits=4)),
    ("Q4_1", 3, 32, 20, partial(_plain_quants.asymmetric, bits=4)),
    ("Q5_0", 6, 32, 22, partial(_plain_quants.symmetric, bits=5)),
    ("Q5_1", 7, 32, 24, partial(_plain_quants.asymmetric, bits=5)),
    ("Q8_0", 8, 32, 34, _plain_quants.symmetric_bytes),
    ("Q2_K", 10, 256, 84, SCHEMES["Q2_K"].quantize),
    ("Q3_K", 11, 256, 110, SCHEMES["Q3_K"].quantize),
    ("Q4_K", 12, 256, 144, SCHEMES["Q4_K"].quantize),
    ("Q5_K", 13, 256, 176, SCHEMES["Q5_K"].quantize),
    ("Q6_K", 14, 256, 210, SCHEMES["Q6_K"].quantize),
    ("IQ2_XXS", 16, 256, 66, None),
    ("IQ2_XS", 17, 256, 74, None),
    ("IQ3_XXS", 18, 256, 98, None),
    ("IQ1_S", 19, 256, 50, None),
    ("IQ4_NL", 20, 32, 18, SCHEMES["IQ4_NL"].quantize),
    ("IQ3_S", 21, 256, 110, None),
    ("IQ2_S", 22, 256, 82, None),
    ("IQ4_XS", 23, 256, 136, SCHEMES["IQ4_XS"].quantize),
    ("IQ1_M", 29, 256, 56, None),
    ("TQ1_0", 34, 256, 54, None),
    ("TQ2_0", 35, 256, 66, None),
    ("MXFP4", 39, 32, 17, _plain_quants.mxfp4),
    ("NVFP4", 40, 64, 36, None),
)


def _dequantize(gguf_id: int, raw: Bytes) -> Floats:
    import gguf

    values = gguf.dequantize(np.ascontiguousarray(raw), gguf.GGMLQuantizationType(gguf_id))
    return values.astype(np.float32, copy=False)


def _block_type(
    name: str, gguf_id: int, block_size: int, block_bytes: int, quantize: BlockQuantizer | None
) -> WeightType:
    return WeightType(
        name=name,
        gguf_id=gguf_id,
        block_size=block_size,
        block_bytes=block_bytes,
        dequantize=partial(_dequantize, gguf_id),
        quantize=quantize and partial(quantize_blocks, quantize, block_size, block_bytes),
    )


def _low_bit_type(name: str, gguf_id: int, block_size: int, *levels: int) -> WeightType:
    dequantize = partial(_low_bits.dequantize, levels=levels)
    return WeightType(
        name=name, gguf_id=gguf_id, block_size=block_size, block_bytes=18, dequantize=dequantize
    )


WEIGHT_TYPES = {
    kind.name: kind
    for kind in (
        F32,
        _floats.F16,
        _floats.BF16,
        *(_block_type(*row) for row in _BLOCK_TYPES),
        _low_bit_type("Q1_0", 41, 128, -1, 1),
        _low_bit_type("Q2_0", 42, 64, -1, 0, 1, 2),
        _floats.F8_E4M3,
    )
}
