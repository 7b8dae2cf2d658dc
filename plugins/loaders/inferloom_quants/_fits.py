"""For each type, how a block's scales are fitted, and how they are stored with its codes.

A block of 256 values (llama.cpp's super-block) is cut into groups. A group's scale is a small
integer times the block's 16-bit `unit`, and so is its offset (llama.cpp's min).
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from inferloom.arrays import Bytes, Floats
from inferloom_quants._blocks import bit_field, half_field, peaks, reciprocal
from inferloom_quants._floats import to_half
from inferloom_quants._groups import Groups, least_error
from inferloom_quants._levels import IQ4_LEVELS, Levels
from inferloom_quants._plain_quants import code_fields

# The integer scales that Q6_K tries, counted outwards from the one that just reaches the peak.
_SCALE_STEPS = (-2, -1, 0, 1, 2, 3, 4, 5, 6, 7)
_ROUNDING_UP = np.float32(2**-25)  # half of the smallest 16-bit float


class Fit(NamedTuple):
    """Each group's scale and offset, just as they will be read back."""

    scales: Floats
    offsets: Floats | None
    pack: Callable[[Bytes], list[Bytes]]
    """From the blocks' codes to all their fields."""


class Scheme(NamedTuple):
    group_size: int
    levels: Levels
    fit: Callable[[Groups], Fit]

    def quantize(self, blocks: Floats) -> list[Bytes]:
        """Round each value to its nearest level, knowing nothing of the matrix's inputs."""
        groups = Groups(blocks, self.group_size, self.levels, None)
        fit = self.fit(groups)
        codes = self.levels.codes(groups.nearest(fit.scales, fit.offsets))
        return fit.pack(groups.in_block_order(codes))


def _one_scale(groups: Groups, *, bits: int) -> Fit:
    scales = _as_half(groups.best_scales())
    return Fit(scales, None, lambda codes: [half_field(scales), *code_fields(codes, bits)])


def _one_scale_and_offset(groups: Groups, *, bits: int) -> Fit:
    scales, offsets = map(_as_half, groups.best_scales_and_offsets())
    fields = [half_field(scales), half_field(-offsets)]
    return Fit(scales, offsets, lambda codes: [*fields, *code_fields(codes, bits)])


def _q8_0(groups: Groups) -> Fit:
    """With so many levels, a search gains nothing."""
    scales = _unit(np.abs(groups.values).max(axis=0) / 127)
    return Fit(scales, None, lambda codes: [half_field(scales), codes - np.uint8(127)])


def _q2_k(groups: Groups) -> Fit:
    fit, units, scales, offsets = _integer_lines(groups, top=15)
    both = bit_field(np.concatenate([scales, offsets]), width=4, span=16)
    return fit(lambda codes: [both, bit_field(codes, width=2, span=32), *units])


def _q3_k(groups: Groups) -> Fit:
    scales, unit, integers = _six_bit_scales(groups)
    own = bit_field(integers, width=4, span=8), bit_field(integers, width=2, span=4, shift=4)

    def pack(codes: Bytes) -> list[Bytes]:
        high_bits = bit_field(codes, width=1, span=32, shift=2)
        return [high_bits, bit_field(codes, width=2, span=32), *own, unit]

    return Fit(scales, None, pack)


def _q4_k(groups: Groups, *, bits: int) -> Fit:
    """Also Q5_K. The last four groups keep their top two bits in the bytes of the first four."""
    fit, units, scales, offsets = _integer_lines(groups, top=63)
    rows = [
        scales[:4] | scales[4:] >> 4 << 6,
        offsets[:4] | offsets[4:] >> 4 << 6,
        scales[4:] & 15 | offsets[4:] << 4,
    ]
    own = np.concatenate(rows, dtype=np.uint8)

    def pack(codes: Bytes) -> list[Bytes]:
        high_bits = [bit_field(codes, width=1, span=32, shift=4)] if bits == 5 else []
        return [*units, own, *high_bits, bit_field(codes, width=4, span=32)]

    return fit(pack)


def _q6_k(groups: Groups) -> Fit:
    reaching = peaks(groups.values) / np.float32(-32)
    unit = _unit(peaks(groups.per_block(reaching)) / np.float32(_SCALE_STEPS[-1] - 128))
    units = groups.per_group(unit)
    nearest = np.rint(reaching * reciprocal(units))
    trials = ((nearest + step * np.sign(nearest)).clip(-128, 127) for step in _SCALE_STEPS)
    (scales,) = least_error((groups.error(trial * units), trial) for trial in trials)
    own = groups.per_block(scales).astype(np.int8).view(np.uint8), half_field(unit)

    def pack(codes: Bytes) -> list[Bytes]:
        low_bits = bit_field(codes, width=4, span=64)
        return [low_bits, bit_field(codes, width=2, span=32, shift=4), *own]

    return Fit(scales * units, None, pack)


def _iq4_xs(groups: Groups) -> Fit:
    scales, unit, integers = _six_bit_scales(groups)
    own = bit_field(integers, width=2, span=1, shift=4), bit_field(integers, width=4, span=1)
    return Fit(scales, None, lambda codes: [unit, *own, bit_field(codes, width=4, span=16)])


def _six_bit_scales(groups: Groups) -> tuple[Floats, Bytes, Bytes]:
    """The scales, the unit's field, and the signed integers plus 32."""
    best = groups.best_scales()
    unit = _unit(peaks(groups.per_block(best)) / np.float32(-32))
    units = groups.per_group(unit)
    trials = _neighbours(best, units, -32, 31)
    (scales,) = least_error((groups.error(trial * units), trial) for trial in trials)
    return scales * units, half_field(unit), groups.per_block(scales + 32).astype(np.uint8)


def _integer_lines(
    groups: Groups, *, top: int
) -> tuple[Callable[[Callable[[Bytes], list[Bytes]]], Fit], list[Bytes], Bytes, Bytes]:
    """The fit but for its `pack`, both units' fields, and the integer scales and offsets."""
    best_scales, best_offsets = groups.best_scales_and_offsets()
    scale_unit = _unit(groups.per_block(best_scales).max(axis=0) / top)
    offset_unit = _unit(groups.per_block(best_offsets).max(axis=0) / top)
    scale_units, offset_units = groups.per_group(scale_unit), groups.per_group(offset_unit)
    trials = itertools.product(
        _neighbours(best_scales, scale_units, 0, top),
        _neighbours(best_offsets, offset_units, 0, top),
    )
    scales, offsets = least_error(
        (groups.error(scale * scale_units, offset * offset_units), scale, offset)
        for scale, offset in trials
    )
    return (
        partial(Fit, scales * scale_units, offsets * offset_units),
        [half_field(scale_unit), half_field(offset_unit)],
        groups.per_block(scales).astype(np.uint8),
        groups.per_block(offsets).astype(np.uint8),
    )


def _as_half(values: Floats) -> Floats:
    return to_half(values).astype(np.float32)


def _unit(wanted: Floats) -> Floats:
    """Round to float16. A subnormal rounds up, or the largest scale would not fit its bits."""
    return _as_half(np.add(wanted, np.sign(wanted) * _ROUNDING_UP))


def _neighbours(wanted: Floats, units: Floats, lowest: int, highest: int) -> list[Floats]:
    below = np.floor(wanted * reciprocal(units)).clip(lowest, highest - 1)
    return [below, below + 1]


SCHEMES = {
    "Q4_0": Scheme(32, Levels(-8, 7), partial(_one_scale, bits=4)),
    "Q4_1": Scheme(32, Levels(0, 15), partial(_one_scale_and_offset, bits=4)),
    "Q5_0": Scheme(32, Levels(-16, 15), partial(_one_scale, bits=5)),
    "Q5_1": Scheme(32, Levels(0, 31), partial(_one_scale_and_offset, bits=5)),
    "Q8_0": Scheme(32, Levels(-127, 127), _q8_0),
    "Q2_K": Scheme(16, Levels(0, 3), _q2_k),
    "Q3_K": Scheme(16, Levels(-4, 3), _q3_k),
    "Q4_K": Scheme(32, Levels(0, 15), partial(_q4_k, bits=4)),
    "Q5_K": Scheme(32, Levels(0, 31), partial(_q4_k, bits=5)),
    "Q6_K": Scheme(16, Levels(-32, 31), _q6_k),
    "IQ4_NL": Scheme(32, IQ4_LEVELS, partial(_one_scale, bits=4)),
    "IQ4_XS": Scheme(32, IQ4_LEVELS, _iq4_xs),
}
