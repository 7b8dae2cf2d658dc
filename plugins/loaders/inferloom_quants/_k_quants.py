"""The K-quants Q4_K, Q5_K and Q6_K, which `gguf` can read but not write.

A block of 256 values (llama.cpp's super-block) is cut into groups. A group's scale is a small
integer times the block's 16-bit `unit`, and so is its offset (llama.cpp's min). Each group tries
several scales and keeps the one with the least weighted squared error.
"""

import itertools
from collections.abc import Iterable

import numpy as np

from inferloom.arrays import Bytes, Floats
from inferloom_quants._blocks import bit_field, half_field, peaks, reciprocal
from inferloom_quants._floats import to_half

# The clipping that is tried: how many steps of a group's range lie below its lowest code, and how
# many above its highest.
_CLIPPINGS = ((0.0, 0.0), (0.3, -0.3), (-0.3, 0.3), (0.3, 0.3), (-0.3, -0.3))
# The integer scales that Q6_K tries, counted outwards from the one that just reaches the peak.
_SCALE_STEPS = (-2, -1, 0, 1, 2, 3, 4, 5, 6, 7)
_ROUNDING_UP = np.float32(2**-25)  # half of the smallest 16-bit float


def symmetric(blocks: Floats) -> list[Bytes]:
    """Q6_K: sixteen groups, each with a signed 8-bit scale."""
    groups = _Groups(blocks, size=16, lowest_code=-32, highest_code=31)
    reaching = peaks(groups.values) / np.float32(-32)
    unit = _unit(peaks(groups.per_block(reaching)) / np.float32(_SCALE_STEPS[-1] - 128))
    units = groups.per_group(unit)
    nearest = np.rint(reaching * reciprocal(units))
    trials = ((nearest + step * np.sign(nearest)).clip(-128, 127) for step in _SCALE_STEPS)
    (scales,) = _least_error((groups.error(trial * units), trial) for trial in trials)

    codes = groups.in_block_order(groups.codes(scales * units) + 32)
    return [
        bit_field(codes, width=4, span=64),
        bit_field(codes, width=2, span=32, shift=4),
        groups.per_block(scales).astype(np.int8).view(np.uint8),
        half_field(unit),
    ]


def asymmetric(blocks: Floats, *, bits: int) -> list[Bytes]:
    """Q4_K and Q5_K: eight groups, each with a 6-bit scale and a 6-bit offset."""
    groups = _Groups(blocks, size=32, lowest_code=0, highest_code=(1 << bits) - 1)
    best_scales, best_offsets = _least_error(groups.fitted_lines())
    scale_unit = _unit(groups.per_block(best_scales).max(axis=0) / 63)
    offset_unit = _unit(groups.per_block(best_offsets).max(axis=0) / 63)
    scale_units, offset_units = groups.per_group(scale_unit), groups.per_group(offset_unit)
    trials = itertools.product(
        _neighbours(best_scales, scale_units), _neighbours(best_offsets, offset_units)
    )
    scales, offsets = _least_error(
        (groups.error(scale * scale_units, offset * offset_units), scale, offset)
        for scale, offset in trials
    )

    codes = groups.in_block_order(groups.codes(scales * scale_units, offsets * offset_units))
    high_bits = [bit_field(codes, width=1, span=32, shift=4)] if bits == 5 else []
    return [
        half_field(scale_unit),
        half_field(offset_unit),
        _six_bit_field(*(groups.per_block(part).astype(np.uint8) for part in (scales, offsets))),
        *high_bits,
        bit_field(codes, width=4, span=32),
    ]


class _Groups:
    """The groups of some blocks as columns. A value is stored as `scale * code - offset`."""

    def __init__(self, blocks: Floats, *, size: int, lowest_code: int, highest_code: int):
        self._block_count = blocks.shape[1]
        self._code_range = np.float32(lowest_code), np.float32(highest_code)
        self.values = blocks.reshape(-1, size, self._block_count).swapaxes(0, 1).reshape(size, -1)
        # An error in a large weight harms a model more than the same error in a small one.
        self._importance = np.abs(self.values)
        self._importance += np.sqrt(_dot(self.values, self.values) / size)
        self._scratch = np.empty_like(self.values)

    def per_block(self, group_values: Floats) -> Floats:
        """Reshape one value for each group to `[groups in a block, blocks]`."""
        return group_values.reshape(-1, self._block_count)

    def per_group(self, block_values: Floats) -> Floats:
        """Repeat each block's value for all its groups."""
        return np.tile(block_values, self.values.shape[1] // self._block_count)

    def in_block_order(self, codes: Floats) -> Bytes:
        grouped = codes.astype(np.uint8).reshape(len(codes), -1, self._block_count)
        return grouped.swapaxes(0, 1).reshape(-1, self._block_count)

    def codes(self, scales: Floats, offsets: Floats | None = None) -> Floats:
        """The nearest codes, in an array that the next call overwrites."""
        raised = self.values if offsets is None else np.add(self.values, offsets, out=self._scratch)
        levels = np.multiply(raised, reciprocal(scales), out=self._scratch)
        return np.rint(levels, out=levels).clip(*self._code_range, out=levels)

    def error(self, scales: Floats, offsets: Floats | None = None) -> Floats:
        residuals = self.codes(scales, offsets)
        residuals *= scales
        residuals -= self.values
        if offsets is not None:
            residuals -= offsets
        return _dot(np.square(residuals, out=residuals), self._importance)

    def fitted_lines(self) -> Iterable[tuple[Floats, Floats, Floats]]:
        """For each clipping, round to codes and refit by least squares: (error, scale, offset)."""
        lowest = np.minimum(self.values.min(axis=0), 0)
        span = self.values.max(axis=0) - lowest
        weights = self._importance * reciprocal(self._importance.sum(axis=0))
        mean = _dot(weights, self.values)
        deviations = weights * (self.values - mean)
        top = self._code_range[1]
        for below, above in _CLIPPINGS:
            step = span / (below + top + above)
            codes = self.codes(step, -lowest - step * below)
            code_mean, covariance = _dot(weights, codes), _dot(deviations, codes)
            variance = _dot(weights, np.square(codes, out=codes)) - code_mean**2
            # Where all codes are alike no line can be fitted, and the step that made them serves.
            scales = np.where(variance > 1e-2, covariance / variance, step)
            offsets = scales * code_mean - mean
            # An offset cannot be negative: such a group gets the best line through zero.
            through_zero = (covariance + mean * code_mean) * reciprocal(variance + code_mean**2)
            scales, offsets = np.where(offsets < 0, through_zero, scales), np.maximum(offsets, 0)
            bias = scales * code_mean - offsets - mean
            # This leaves out the variance of the values, which adds the same to every error.
            yield scales * (scales * variance - 2 * covariance) + bias**2, scales, offsets


def _dot(first: Floats, second: Floats) -> Floats:
    sums: Floats = np.einsum("ij,ij->j", first, second)
    return sums


def _least_error(trials: Iterable[tuple[Floats, ...]]) -> tuple[Floats, ...]:
    """From trials of (error, *choices), take for each group the choices with the least error."""
    errors, *choices = (np.stack(part) for part in zip(*trials, strict=True))
    winners = errors.argmin(axis=0), np.arange(errors.shape[1])
    return tuple(choice[winners] for choice in choices)


def _unit(wanted: Floats) -> Floats:
    """Round to float16. A subnormal rounds up, or the largest scale would not fit its bits."""
    raised = np.add(wanted, np.sign(wanted) * _ROUNDING_UP)
    return to_half(raised).astype(np.float32)


def _neighbours(wanted: Floats, units: Floats) -> list[Floats]:
    below = np.floor(wanted * reciprocal(units)).clip(0, 62)
    return [below, below + 1]


def _six_bit_field(scales: Bytes, offsets: Bytes) -> Bytes:
    """The last four groups keep their top two bits in the bytes of the first four."""
    rows = [
        scales[:4] | scales[4:] >> 4 << 6,
        offsets[:4] | offsets[4:] >> 4 << 6,
        scales[4:] & 15 | offsets[4:] << 4,
    ]
    return np.concatenate(rows, dtype=np.uint8)
