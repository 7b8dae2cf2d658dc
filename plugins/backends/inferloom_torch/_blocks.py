"""Dequantizes GGUF's weight types on the device. Each takes uint8 `[blocks, block bytes]`."""

from collections.abc import Callable

import torch
from torch import Tensor

from inferloom_torch._codebook_blocks import CODEBOOK_DEQUANTIZERS
from inferloom_torch._fields import constant, half, look_up, scaled, unpack, with_high_bits


def _small_floats(exponent_bits: int, mantissa_bits: int) -> tuple[float, ...]:
    """The value of each code of a float format, up to its sign bit."""
    bias, one = (1 << exponent_bits - 1) - 1, 1 << mantissa_bits
    return tuple(
        (mantissa / one + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(1 << exponent_bits)
        for mantissa in range(one)
    )


def _with_negatives(values: tuple[float, ...]) -> tuple[float, ...]:
    return (*values, *(-value for value in values))


_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = _with_negatives(_small_floats(2, 1))
_E4M3 = _with_negatives((*_small_floats(4, 3)[:-1], torch.nan))
# MXFP4 doubles its codes and halves its scales, so that the largest scale is a float32.
_DOUBLED_E2M1 = tuple(2 * value for value in _E2M1)
_HALVED_E8M0 = tuple(2.0 ** (exponent - 128) for exponent in range(256))
# ggml ignores the sign of these scales, and takes the code of NaN for zero.
_NVFP4_SCALES = (*_small_floats(4, 3)[:-1], 0, *_small_floats(4, 3))


def _decoded(codes: Tensor, values: tuple[float, ...]) -> Tensor:
    return look_up(constant(values, torch.float32, codes.device), codes)


def _centered(codes: Tensor, zero: int) -> Tensor:
    return codes.view(torch.int8).sub_(zero)


def _nibbles(field: Tensor) -> Tensor:
    return unpack(field, width=4, span=16)


def _five_bit_codes(field: Tensor) -> Tensor:
    return with_high_bits(_nibbles(field[:, 4:]), unpack(field[:, :4], width=1, span=1), 4)


def _nonlinear(field: Tensor) -> Tensor:
    return _decoded(_nibbles(field), _NONLINEAR_LEVELS)


def _with_six_bit_scales(blocks: Tensor, codes: Tensor) -> Tensor:
    """Q4_K and Q5_K open alike: two float16 factors, then eight scales and eight minimums."""
    early = torch.unflatten(blocks[:, 4:12], 1, (2, 4))
    late = unpack(blocks[:, 12:16], width=4, span=4).view(-1, 2, 4) | (early >> 6 << 4)
    scales, minimums = torch.cat([early & 63, late], dim=2).unbind(1)
    return scaled(codes, scales * half(blocks, 0), minimums * -half(blocks, 2))


def _q2_k(blocks: Tensor) -> Tensor:
    scales = (blocks[:, :16] & 15) * half(blocks, 80)
    offsets = (blocks[:, :16] >> 4) * -half(blocks, 82)
    return scaled(unpack(blocks[:, 16:80], width=2, span=32), scales, offsets)


def _q3_k(blocks: Tensor) -> Tensor:
    low = unpack(blocks[:, 32:96], width=2, span=32)
    codes = with_high_bits(low, unpack(blocks[:, :32], width=1, span=32), 2)
    low = unpack(blocks[:, 96:104], width=4, span=8)
    scales = with_high_bits(low, unpack(blocks[:, 104:108], width=2, span=4), 4)
    return scaled(_centered(codes, 4), _centered(scales, 32) * half(blocks, 108))


def _q5_k(blocks: Tensor) -> Tensor:
    low = unpack(blocks[:, 48:], width=4, span=32)
    codes = with_high_bits(low, unpack(blocks[:, 16:48], width=1, span=32), 4)
    return _with_six_bit_scales(blocks, codes)


def _q6_k(blocks: Tensor) -> Tensor:
    low = unpack(blocks[:, :128], width=4, span=64)
    codes = with_high_bits(low, unpack(blocks[:, 128:192], width=2, span=32), 4)
    return scaled(_centered(codes, 32), blocks[:, 192:208].view(torch.int8) * half(blocks, 208))


def _iq4_xs(blocks: Tensor) -> Tensor:
    low = unpack(blocks[:, 4:8], width=4, span=1)
    scales = with_high_bits(low, unpack(blocks[:, 2:4], width=2, span=1), 4)
    return scaled(_nonlinear(blocks[:, 8:]), _centered(scales, 32) * half(blocks, 0))


def _nvfp4(blocks: Tensor) -> Tensor:
    values = _decoded(unpack(blocks[:, 4:], width=4, span=8), _E2M1)
    return scaled(values, _decoded(blocks[:, :4], _NVFP4_SCALES))


def _trits(field: Tensor, count: int) -> Tensor:
    """A byte is a fraction of 256, whose first `count` digits in base 3 are codes."""
    powers = constant(tuple(3**digit for digit in range(count)), torch.uint8, field.device)
    return ((field[:, None, :] * powers[:, None]).flatten(1).short() * 3 >> 8) - 1


def _tq1_0(blocks: Tensor) -> Tensor:
    parts = _trits(blocks[:, :32], 5), _trits(blocks[:, 32:48], 5), _trits(blocks[:, 48:52], 4)
    return scaled(torch.cat(parts, dim=1), half(blocks, 52))


DEQUANTIZERS: dict[str, Callable[[Tensor], Tensor]] = {
    "F16": lambda b: b.view(torch.float16).float(),
    "BF16": lambda b: b.view(torch.bfloat16).float(),
    "F8_E4M3": lambda b: _decoded(b, _E4M3),
    "Q1_0": lambda b: scaled(_centered(2 * unpack(b[:, 2:], width=1, span=1), 1), half(b, 0)),
    "Q2_0": lambda b: scaled(_centered(unpack(b[:, 2:], width=2, span=1), 1), half(b, 0)),
    "Q4_0": lambda b: scaled(_centered(_nibbles(b[:, 2:]), 8), half(b, 0)),
    "Q4_1": lambda b: scaled(_nibbles(b[:, 4:]), half(b, 0), half(b, 2)),
    "Q5_0": lambda b: scaled(_centered(_five_bit_codes(b[:, 2:]), 16), half(b, 0)),
    "Q5_1": lambda b: scaled(_five_bit_codes(b[:, 4:]), half(b, 0), half(b, 2)),
    "Q8_0": lambda b: scaled(b[:, 2:].view(torch.int8), half(b, 0)),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda b: _with_six_bit_scales(b, unpack(b[:, 16:], width=4, span=32)),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda b: scaled(_nonlinear(b[:, 2:]), half(b, 0)),
    "IQ4_XS": _iq4_xs,
    "TQ1_0": _tq1_0,
    "TQ2_0": lambda b: scaled(_centered(unpack(b[:, :64], width=2, span=32), 1), half(b, 64)),
    "MXFP4": lambda b: scaled(
        _decoded(_nibbles(b[:, 1:]), _DOUBLED_E2M1), _decoded(b[:, :1], _HALVED_E8M0)
    ),
    "NVFP4": _nvfp4,
    **CODEBOOK_DEQUANTIZERS,
}
