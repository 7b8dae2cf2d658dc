"""For each type of scaled integers, its groups, levels and scaling, and how a block stores them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from inferloom.arrays import Bytes, Floats
from inferloom_quants import _scalings
from inferloom_quants._blocks import bit_field, half_field
from inferloom_quants._groups import Groups
from inferloom_quants._levels import IQ4_LEVELS, Levels
from inferloom_quants._plain_quants import code_fields


class Scheme(NamedTuple):
    group_size: int
    levels: Levels
    scaling: _scalings.Scaling

    pack: Callable[[Floats, Floats, Bytes], list[Bytes]]
    """From units, factors and codes, with the blocks on their last axis, to the blocks' fields."""

    def quantize(self, blocks: Floats) -> list[Bytes]:
        """Round each value to its nearest level, knowing nothing of the matrix's inputs."""
        return self.by_importance(blocks, None)

    def by_importance(self, blocks: Floats, importance: Floats | None) -> list[Bytes]:
        groups = Groups(blocks, self.group_size, self.levels, importance)
        units = self.scaling.units(groups)
        group_units = groups.per_group(units)
        factors = self.scaling.factors(groups, group_units)
        codes = self.levels.codes(groups.nearest(*factors * group_units))
        return self.pack(units, groups.per_block(factors), groups.in_block_order(codes))


def _one_scale(_: Floats, factors: Floats, codes: Bytes, *, bits: int) -> list[Bytes]:
    return [half_field(factors[0, 0]), *code_fields(codes, bits)]


def _scale_and_min(_: Floats, factors: Floats, codes: Bytes, *, bits: int) -> list[Bytes]:
    return [half_field(factors[0, 0]), half_field(-factors[1, 0]), *code_fields(codes, bits)]


def _q8_0(_: Floats, factors: Floats, codes: Bytes) -> list[Bytes]:
    return [half_field(factors[0, 0]), codes - np.uint8(127)]


def _q2_k(units: Floats, factors: Floats, codes: Bytes) -> list[Bytes]:
    both = bit_field(np.concatenate(factors.astype(np.uint8)), width=4, span=16)
    return [both, bit_field(codes, width=2, span=32), *map(half_field, units)]


def _q3_k(units: Floats, factors: Floats, codes: Bytes) -> list[Bytes]:
    scales = (factors[0] + 32).astype(np.uint8)
    return [
        bit_field(codes, width=1, span=32, shift=2),
        bit_field(codes, width=2, span=32),
        bit_field(scales, width=4, span=8),
        bit_field(scales, width=2, span=4, shift=4),
        half_field(units[0]),
    ]


def _q4_k(units: Floats, factors: Floats, codes: Bytes, *, bits: int) -> list[Bytes]:
    """Also Q5_K. The last four groups keep their top two bits in the bytes of the first four."""
    scales, offsets = factors.astype(np.uint8)
    return [
        *map(half_field, units),
        scales[:4] | scales[4:] >> 4 << 6,
        offsets[:4] | offsets[4:] >> 4 << 6,
        scales[4:] & 15 | offsets[4:] << 4,
        *([bit_field(codes, width=1, span=32, shift=4)] if bits == 5 else []),
        bit_field(codes, width=4, span=32),
    ]


def _q6_k(units: Floats, factors: Floats, codes: Bytes) -> list[Bytes]:
    return [
        bit_field(codes, width=4, span=64),
        bit_field(codes, width=2, span=32, shift=4),
        factors[0].astype(np.int8).view(np.uint8),
        half_field(units[0]),
    ]


def _iq4_xs(units: Floats, factors: Floats, codes: Bytes) -> list[Bytes]:
    scales = (factors[0] + 32).astype(np.uint8)
    return [
        half_field(units[0]),
        bit_field(scales, width=2, span=1, shift=4),
        bit_field(scales, width=4, span=1),
        bit_field(codes, width=4, span=16),
    ]


SCHEMES = {
    "Q4_0": Scheme(32, Levels(-8, 7), _scalings.HALF_SCALE, partial(_one_scale, bits=4)),
    "Q4_1": Scheme(32, Levels(0, 15), _scalings.HALF_AFFINE, partial(_scale_and_min, bits=4)),
    "Q5_0": Scheme(32, Levels(-16, 15), _scalings.HALF_SCALE, partial(_one_scale, bits=5)),
    "Q5_1": Scheme(32, Levels(0, 31), _scalings.HALF_AFFINE, partial(_scale_and_min, bits=5)),
    "Q8_0": Scheme(32, Levels(-127, 127), _scalings.PEAK_SCALE, _q8_0),
    "Q2_K": Scheme(16, Levels(0, 3), _scalings.integer_affine(15), _q2_k),
    "Q3_K": Scheme(16, Levels(-4, 3), _scalings.SIX_BIT_SCALES, _q3_k),
    "Q4_K": Scheme(32, Levels(0, 15), _scalings.integer_affine(63), partial(_q4_k, bits=4)),
    "Q5_K": Scheme(32, Levels(0, 31), _scalings.integer_affine(63), partial(_q4_k, bits=5)),
    "Q6_K": Scheme(16, Levels(-32, 31), _scalings.BYTE_SCALES, _q6_k),
    "IQ4_NL": Scheme(32, IQ4_LEVELS, _scalings.HALF_SCALE, partial(_one_scale, bits=4)),
    "IQ4_XS": Scheme(32, IQ4_LEVELS, _scalings.SIX_BIT_SCALES, _iq4_xs),
}
