"""Dequantizes the IQ1, IQ2 and IQ3 types, whose codes are indices of runs in a codebook."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from inferloom_backend_kit import codebook
from inferloom_torch._fields import constant, half, look_up, scaled, unpack, with_high_bits

_SIGNS = tuple(-1 if byte >> bit & 1 else 1 for byte in range(256) for bit in range(8))
# Where seven signs are stored, the eighth makes the count of minus signs even.
_WITH_PARITY = tuple(bits | bits.bit_count() % 2 << 7 for bits in range(128))
_IQ1_SHIFT = 0.125


@functools.cache
def _codebook(type_name: str, device: torch.device) -> Tensor:
    return torch.tensor(codebook(type_name), dtype=torch.float32, device=device)


def _runs(type_name: str, low: Tensor, high: Tensor | None = None) -> Tensor:
    indices = low if high is None else with_high_bits(low.int(), high, 8)
    return look_up(_codebook(type_name, low.device), indices)


def _signed(values: Tensor, sign_bytes: Tensor) -> Tensor:
    signs = constant(_SIGNS, torch.float32, values.device).view(256, 8)
    return values.mul_(look_up(signs, sign_bytes))


def _with_parity(seven_signs: Tensor) -> Tensor:
    return look_up(constant(_WITH_PARITY, torch.int32, seven_signs.device), seven_signs)


def _four_fields(words: Tensor, width: int) -> Tensor:
    shifts = constant(tuple(range(0, 4 * width, width)), words.dtype, words.device)
    return (words[:, :, None] >> shifts).flatten(1).bitwise_and_((1 << width) - 1)


def _words(field: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy, since the field may not be aligned for `dtype`."""
    return field.clone(memory_format=torch.contiguous_format).view(dtype).flatten(1)


def _odd(scales: Tensor) -> Tensor:
    return 2 * scales + 1


def _nibbles(field: Tensor) -> Tensor:
    return unpack(field, width=4, span=1)


def _extra_small(values: Tensor, words: Tensor, unit: Tensor) -> Tensor:
    """A word of IQ2_XXS or IQ3_XXS has four times seven signs, and then a scale."""
    signed = _signed(values, _with_parity(_four_fields(words, 7)))
    return scaled(signed, _odd(words >> 28 & 15) * unit)


def _iq2_xxs(blocks: Tensor) -> Tensor:
    indices, words = torch.unflatten(blocks[:, 2:], 1, (8, 2, 4)).unbind(2)
    return _extra_small(_runs("IQ2_XXS", indices), _words(words, torch.int32), half(blocks, 0) / 8)


def _iq3_xxs(blocks: Tensor) -> Tensor:
    words = _words(blocks[:, 66:], torch.int32)
    return _extra_small(_runs("IQ3_XXS", blocks[:, 2:66]), words, half(blocks, 0) / 4)


def _iq2_xs(blocks: Tensor) -> Tensor:
    low, high = blocks[:, 2:66:2], blocks[:, 3:66:2]
    values = _signed(_runs("IQ2_XS", low, high & 1), _with_parity(high >> 1))
    return scaled(values, _odd(_nibbles(blocks[:, 66:])) * (half(blocks, 0) / 8))


def _iq2_s(blocks: Tensor) -> Tensor:
    values = _runs("IQ2_S", blocks[:, 2:34], unpack(blocks[:, 66:74], width=2, span=1))
    scales = _odd(_nibbles(blocks[:, 74:])) * (half(blocks, 0) / 8)
    return scaled(_signed(values, blocks[:, 34:66]), scales)


def _iq3_s(blocks: Tensor) -> Tensor:
    values = _runs("IQ3_S", blocks[:, 2:66], unpack(blocks[:, 66:74], width=1, span=1))
    scales = _odd(_nibbles(blocks[:, 106:])) * half(blocks, 0)
    return scaled(_signed(values, blocks[:, 74:106]), scales)


def _shifted(values: Tensor, is_downwards: Tensor) -> Tensor:
    """Each flag moves an equal share of a block's values."""
    shares = torch.unflatten(values, 1, (is_downwards.shape[1], -1))
    return shares.add_(torch.where(is_downwards, -_IQ1_SHIFT, _IQ1_SHIFT)[..., None]).flatten(1)


def _iq1_s(blocks: Tensor) -> Tensor:
    words = _words(blocks[:, 34:], torch.int16)
    values = _shifted(_runs("IQ1_S", blocks[:, 2:34], _four_fields(words, 3)), words < 0)
    return scaled(values, _odd(words >> 12 & 7) * half(blocks, 0))


def _iq1_m(blocks: Tensor) -> Tensor:
    high = _nibbles(blocks[:, 32:48])
    values = _shifted(_runs("IQ1_M", blocks[:, :32], high & 7), high > 7)
    # The block's float16 is spread over the top four bits of its four words of scales.
    unit = half(blocks[:, 49::4] >> 4 | blocks[:, 51::4] & 0xF0, 0)
    return scaled(values, _odd(_four_fields(_words(blocks[:, 48:], torch.int16), 3)) * unit)


CODEBOOK_DEQUANTIZERS: dict[str, Callable[[Tensor], Tensor]] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
