"""Dequantizes GGUF's block formats on the device. Each takes uint8 `[blocks, block bytes]`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@functools.cache
def _constant(values: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].view(torch.float16).float()


def _unpack(field: Tensor, *, width: int, span: int) -> Tensor:
    """In each `span` bytes, the low `width` bits are `span` codes, and so on up the bits."""
    if span == 1:
        shifts = _constant(tuple(range(0, 8, width)), torch.uint8, field.device)
        planes = field[:, :, None] >> shifts
    else:
        runs = torch.unflatten(field, 1, (-1, span))
        planes = torch.stack([runs, *(runs >> shift for shift in range(width, 8, width))], dim=2)
    return planes.flatten(1).bitwise_and_((1 << width) - 1)


def _with_high_bits(low: Tensor, high: Tensor, shift: int) -> Tensor:
    return low.add_(high, alpha=1 << shift)


def _centered(codes: Tensor, zero: int) -> Tensor:
    return codes.view(torch.int8).sub_(zero)


def _scaled(codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each column of `scales` and `offsets` serves an equal share of a block's codes."""
    values = torch.unflatten(codes.float(), 1, (scales.shape[1], -1)).mul_(scales[..., None])
    return values if offsets is None else values.add_(offsets[..., None])


def _nibbles(field: Tensor) -> Tensor:
    return _unpack(field, width=4, span=16)


def _five_bit_codes(field: Tensor) -> Tensor:
    return _with_high_bits(_nibbles(field[:, 4:]), _unpack(field[:, :4], width=1, span=1), 4)


def _nonlinear(field: Tensor) -> Tensor:
    codes = _nibbles(field)
    levels = _constant(_NONLINEAR_LEVELS, torch.float32, field.device)
    return levels.index_select(0, codes.flatten().int()).view(codes.shape)


def _with_six_bit_scales(blocks: Tensor, codes: Tensor) -> Tensor:
    """Q4_K and Q5_K open alike: two float16 factors, then eight scales and eight minimums."""
    early = torch.unflatten(blocks[:, 4:12], 1, (2, 4))
    late = _unpack(blocks[:, 12:16], width=4, span=4).view(-1, 2, 4) | (early >> 6 << 4)
    scales, minimums = torch.cat([early & 63, late], dim=2).unbind(1)
    return _scaled(codes, scales * _half(blocks, 0), minimums * -_half(blocks, 2))


def _q2_k(blocks: Tensor) -> Tensor:
    scales = (blocks[:, :16] & 15) * _half(blocks, 80)
    offsets = (blocks[:, :16] >> 4) * -_half(blocks, 82)
    return _scaled(_unpack(blocks[:, 16:80], width=2, span=32), scales, offsets)


def _q3_k(blocks: Tensor) -> Tensor:
    low = _unpack(blocks[:, 32:96], width=2, span=32)
    codes = _with_high_bits(low, _unpack(blocks[:, :32], width=1, span=32), 2)
    low = _unpack(blocks[:, 96:104], width=4, span=8)
    scales = _with_high_bits(low, _unpack(blocks[:, 104:108], width=2, span=4), 4)
    return _scaled(_centered(codes, 4), _centered(scales, 32) * _half(blocks, 108))


def _q5_k(blocks: Tensor) -> Tensor:
    low = _unpack(blocks[:, 48:], width=4, span=32)
    codes = _with_high_bits(low, _unpack(blocks[:, 16:48], width=1, span=32), 4)
    return _with_six_bit_scales(blocks, codes)


def _q6_k(blocks: Tensor) -> Tensor:
    low = _unpack(blocks[:, :128], width=4, span=64)
    codes = _with_high_bits(low, _unpack(blocks[:, 128:192], width=2, span=32), 4)
    return _scaled(_centered(codes, 32), blocks[:, 192:208].view(torch.int8) * _half(blocks, 208))


def _iq4_xs(blocks: Tensor) -> Tensor:
    low = _unpack(blocks[:, 4:8], width=4, span=1)
    scales = _with_high_bits(low, _unpack(blocks[:, 2:4], width=2, span=1), 4)
    return _scaled(_nonlinear(blocks[:, 8:]), _centered(scales, 32) * _half(blocks, 0))


DEQUANTIZERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q4_0": lambda b: _scaled(_centered(_nibbles(b[:, 2:]), 8), _half(b, 0)),
    "Q4_1": lambda b: _scaled(_nibbles(b[:, 4:]), _half(b, 0), _half(b, 2)),
    "Q5_0": lambda b: _scaled(_centered(_five_bit_codes(b[:, 2:]), 16), _half(b, 0)),
    "Q5_1": lambda b: _scaled(_five_bit_codes(b[:, 4:]), _half(b, 0), _half(b, 2)),
    "Q8_0": lambda b: _scaled(b[:, 2:].view(torch.int8), _half(b, 0)),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda b: _with_six_bit_scales(b, _unpack(b[:, 16:], width=4, span=32)),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda b: _scaled(_nonlinear(b[:, 2:]), _half(b, 0)),
    "IQ4_XS": _iq4_xs,
}
