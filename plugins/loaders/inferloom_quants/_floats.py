"""The narrow float types. `gguf` (0.19) lacks F8_E4M3, and takes 2.5 times as long for BF16."""

import numpy as np
from numpy.typing import NDArray

from inferloom.arrays import Bytes, Floats
from inferloom.errors import InvalidInput
from inferloom.tensor import WeightType

_F16_EXPONENT = 0x7C00
_BF16_EXPONENT = 0x7F80


def require_finite(values: Floats) -> None:
    if not np.isfinite(values).all():
        raise InvalidInput("It holds values that are not finite, so the source is damaged.")


def to_half(values: Floats) -> NDArray[np.float16]:
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16, order="C")
    if _any_not_finite(halves.view(np.uint16), _F16_EXPONENT):
        raise InvalidInput("Its values need more than the range of 16-bit floats. Use BF16 or F32.")
    return halves


def _any_not_finite(bits: NDArray[np.uint16], exponent: int) -> bool:
    """Whether there is an infinity or a NaN, which are the numbers with a full exponent."""
    return bool((bits & exponent).max(initial=0) == exponent)


def _quantize_f16(values: Floats) -> Bytes:
    require_finite(values)
    return to_half(values).view(np.uint8)


def _quantize_bf16(values: Floats) -> Bytes:
    require_finite(values)
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    biased = bits >> 16
    biased &= 1  # round half to even
    biased += 0x7FFF
    biased += bits
    biased >>= 16
    rounded = biased.astype(np.uint16)
    if _any_not_finite(rounded, _BF16_EXPONENT):
        raise InvalidInput("Its values need more than the range of BF16. Use F32.")
    return rounded.view(np.uint8)


def _dequantize_bf16(raw: Bytes) -> Floats:
    return np.left_shift(raw.view(np.uint16), 16, dtype=np.uint32).view(np.float32)


def _dequantize_f8(raw: Bytes) -> Floats:
    """Moved into a float16, the bits mean 256 times less. Only the last magnitude is a NaN."""
    codes = np.arange(256, dtype=np.uint16)
    values = (codes >> 7 << 15 | (codes & 127) << 7).view(np.float16).astype(np.float32) * 256
    values[127::128] = np.nan
    return values[raw]


F8_E4M3 = WeightType(
    name="F8_E4M3", gguf_id=43, block_size=1, block_bytes=1, dequantize=_dequantize_f8
)
F16 = WeightType(
    name="F16",
    gguf_id=1,
    block_size=1,
    block_bytes=2,
    dequantize=lambda raw: raw.view(np.float16).astype(np.float32),
    quantize=_quantize_f16,
)
BF16 = WeightType(
    name="BF16",
    gguf_id=30,
    block_size=1,
    block_bytes=2,
    dequantize=_dequantize_bf16,
    quantize=_quantize_bf16,
)
