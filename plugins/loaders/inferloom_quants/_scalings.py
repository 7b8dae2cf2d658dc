"""The ways in which GGUF's types hold their groups' scales and offsets (llama.cpp's mins).

Each is a factor of the group times a unit of its block. In a block of 256 values, llama.cpp's
super-block, the units are 16-bit floats and the factors are small integers. A block of one group
has 16-bit factors. Arrays have a row for the scales and, if the type has them, one for the offsets.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from inferloom.arrays import Floats
from inferloom_quants._blocks import peaks, reciprocal
from inferloom_quants._floats import to_half
from inferloom_quants._groups import Groups, least_error

# The integer scales that Q6_K tries, counted outwards from the one that just reaches the peak.
_SCALE_STEPS = (-2, -1, 0, 1, 2, 3, 4, 5, 6, 7)
_ROUNDING_UP = np.float32(2**-25)  # half of the smallest 16-bit float


class Scaling(NamedTuple):
    units: Callable[[Groups], Floats]
    """With a column for each block."""

    factors: Callable[[Groups, Floats], Floats]
    """The best for each group, given its units."""


def _whole_block(factors: Callable[[Groups], Floats], rows: int) -> Scaling:
    return Scaling(
        lambda groups: np.ones((rows, groups.block_count), np.float32),
        lambda groups, _: factors(groups),
    )


def integer_affine(top: int) -> Scaling:
    """Scales and offsets from 0 to `top`."""

    def units(groups: Groups) -> Floats:
        return _unit(groups.per_block(groups.best_affine).max(axis=1) / top)

    def factors(groups: Groups, units: Floats) -> Floats:
        below, above = _neighbours(groups.best_affine, units, 0, top)
        trials = itertools.product((below[0], above[0]), (below[1], above[1]))
        return least_error(
            (groups.error(scale * units[0], offset * units[1]), scale, offset)
            for scale, offset in trials
        )

    return Scaling(units, factors)


def _six_bit_units(groups: Groups) -> Floats:
    return _unit(peaks(groups.per_block(groups.best_scales)[0]) / np.float32(-32))[None]


def _six_bit_scales(groups: Groups, units: Floats) -> Floats:
    trials = _neighbours(groups.best_scales[0], units[0], -32, 31)
    return least_error((groups.error(trial * units[0]), trial) for trial in trials)


def _byte_units(groups: Groups) -> Floats:
    largest = peaks(groups.per_block(_peak_scales(groups)[None])[0])
    return _unit(largest / np.float32(_SCALE_STEPS[-1] - 128))[None]


def _byte_scales(groups: Groups, units: Floats) -> Floats:
    nearest = np.rint(_peak_scales(groups) * reciprocal(units[0]))
    trials = ((nearest + step * np.sign(nearest)).clip(-128, 127) for step in _SCALE_STEPS)
    return least_error((groups.error(trial * units[0]), trial) for trial in trials)


def _peak_scales(groups: Groups) -> Floats:
    return peaks(groups.values) / groups.levels.lowest


def _as_half(values: Floats) -> Floats:
    return to_half(values).astype(np.float32)


def _unit(wanted: Floats) -> Floats:
    """Round to float16. A subnormal rounds up, or the largest scale would not fit its bits."""
    return _as_half(np.add(wanted, np.sign(wanted) * _ROUNDING_UP))


def _neighbours(wanted: Floats, units: Floats, lowest: int, highest: int) -> list[Floats]:
    below = np.floor(wanted * reciprocal(units)).clip(lowest, highest - 1)
    return [below, below + 1]


HALF_SCALE = _whole_block(lambda groups: _as_half(groups.best_scales), rows=1)
HALF_AFFINE = _whole_block(lambda groups: _as_half(groups.best_affine), rows=2)
# With as many levels as Q8_0's, a search gains nothing.
PEAK_SCALE = _whole_block(
    lambda groups: _unit(np.abs(groups.values).max(axis=0, keepdims=True) / 127), rows=1
)
SIX_BIT_SCALES = Scaling(_six_bit_units, _six_bit_scales)
BYTE_SCALES = Scaling(_byte_units, _byte_scales)
