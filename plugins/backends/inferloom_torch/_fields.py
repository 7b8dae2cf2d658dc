"""Reads the fields of blocks, which are uint8 `[blocks, bytes]`, and puts values together."""

import functools

import torch
from torch import Tensor


@functools.cache
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].view(torch.float16).float()


def unpack(field: Tensor, *, width: int, span: int) -> Tensor:
    """In each `span` bytes, the low `width` bits are `span` codes, and so on up the bits."""
    if span == 1:
        shifts = constant(tuple(range(0, 8, width)), torch.uint8, field.device)
        planes = field[:, :, None] >> shifts
    else:
        runs = torch.unflatten(field, 1, (-1, span))
        planes = torch.stack([runs, *(runs >> shift for shift in range(width, 8, width))], dim=2)
    return planes.flatten(1).bitwise_and_((1 << width) - 1)


def with_high_bits(low: Tensor, high: Tensor, shift: int) -> Tensor:
    return low.add_(high, alpha=1 << shift)


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    """Replace each code by its entry in `table`, which may be a run of values."""
    return table.index_select(0, codes.flatten().int()).view(len(codes), -1)


def scaled(codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each column of `scales` and `offsets` serves an equal share of a block's codes."""
    values = torch.unflatten(codes.float(), 1, (scales.shape[1], -1)).mul_(scales[..., None])
    return values if offsets is None else values.add_(offsets[..., None])
