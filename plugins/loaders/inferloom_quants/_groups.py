"""Searches for the scale of each group of values that leaves the least weighted squared error."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from inferloom.arrays import Bytes, Floats
from inferloom_quants._blocks import peaks, reciprocal
from inferloom_quants._levels import Levels

Clippings: TypeAlias = Sequence[tuple[float, float]]
"""How many steps of a group's range lie below its lowest level, and how many above its highest."""

_CLIPPINGS = ((0.0, 0.0), (0.3, -0.3), (-0.3, 0.3), (0.3, 0.3), (-0.3, -0.3))
# Few levels, or a few important values, gain from cutting the range further.
_MORE_CLIPPINGS = (*_CLIPPINGS, (0.7, 0.0), (0.0, 0.7), (0.7, 0.7))
# Where a group's peak is put, as a share of the lowest level or, if negative, of the highest.
_REACHES = (0.86, 0.93, 1.0, 1.05, 1.11, 1.2, -0.9, -1.0, -1.08)
# A rough search errs towards a large scale, so that units made from it leave room for the best.
_ROOMY_CLIPPING, _ROOMY_REACH = (-0.5, -0.5), 0.85


class Groups:
    """The groups of some blocks as columns. A value is stored as `scale * level - offset`."""

    def __init__(
        self,
        blocks: Floats,
        size: int,
        levels: Levels,
        importance: Floats | None,
        *,
        roughly: bool = False,
    ):
        """`roughly` makes each search one trial."""
        self.block_count = blocks.shape[1]
        usual = _CLIPPINGS if importance is None and levels.highest > 3 else _MORE_CLIPPINGS
        self._clippings: Clippings = [_ROOMY_CLIPPING] if roughly else usual
        self._reaches: Sequence[float] = [_ROOMY_REACH] if roughly else _REACHES
        self.levels = levels
        self.values = self._grouped(blocks, size)
        if importance is None:
            # An error in a large weight harms a model more than the same error in a small one.
            self._importance = np.abs(self.values)
            self._importance += np.sqrt(_dot(self.values, self.values) / size)
        else:
            self._importance = self._grouped(importance, size)
        self._scratch = np.empty_like(self.values)
        # Not `cached_property`, which in Python 3.11 lets only one thread search at a time.
        self._best_scales: Floats | None = None
        self._best_affine: Floats | None = None

    def per_block(self, group_values: Floats) -> Floats:
        """Reshape `[rows, groups]` to `[rows, groups in a block, blocks]`."""
        return group_values.reshape(len(group_values), -1, self.block_count)

    def per_group(self, block_values: Floats) -> Floats:
        """Repeat each block's values for all its groups."""
        return np.tile(block_values, self.values.shape[1] // self.block_count)

    def in_block_order(self, codes: Bytes) -> Bytes:
        grouped = codes.reshape(len(codes), -1, self.block_count)
        return grouped.swapaxes(0, 1).reshape(-1, self.block_count)

    def nearest(self, scales: Floats, offsets: Floats | None = None) -> Floats:
        """The nearest levels, in an array that the next call overwrites."""
        raised = self.values if offsets is None else np.add(self.values, offsets, out=self._scratch)
        return self.levels.round(np.multiply(raised, reciprocal(scales), out=self._scratch))

    def error(self, scales: Floats, offsets: Floats | None = None) -> Floats:
        residuals = self.nearest(scales, offsets)
        residuals *= scales
        residuals -= self.values
        if offsets is not None:
            residuals -= offsets
        return _dot(np.square(residuals, out=residuals), self._importance)

    @property
    def best_scales(self) -> Floats:
        """One row, for a type without offsets. A scale may be negative."""
        if self._best_scales is None:
            self._best_scales = least_error(self._fitted_scales())
        return self._best_scales

    @property
    def best_affine(self) -> Floats:
        """A row of scales and one of offsets."""
        if self._best_affine is None:
            self._best_affine = least_error(self._fitted_affine())
        return self._best_affine

    def _grouped(self, blocks: Floats, size: int) -> Floats:
        return blocks.reshape(-1, size, self.block_count).swapaxes(0, 1).reshape(size, -1)

    def _fitted_scales(self) -> Iterator[tuple[Floats, Floats]]:
        """For each reach, round to levels and refit by least squares: (error, scale)."""
        peak, weighted = peaks(self.values), self._importance * self.values
        for reach in self._reaches:
            level = reach * (self.levels.lowest if reach > 0 else -self.levels.highest)
            levels = self.nearest(peak / level)
            product = _dot(weighted, levels)
            scales = product * reciprocal(_dot(self._importance, np.square(levels, out=levels)))
            # This leaves out the values' own squares, which add the same to every error.
            yield -product * scales, scales

    def _fitted_affine(self) -> Iterator[tuple[Floats, Floats, Floats]]:
        """For each clipping, round to codes and refit by least squares: (error, scale, offset)."""
        lowest = np.minimum(self.values.min(axis=0), 0)
        span = self.values.max(axis=0) - lowest
        weights = self._importance * reciprocal(self._importance.sum(axis=0))
        mean = _dot(weights, self.values)
        deviations = weights * (self.values - mean)
        top = self.levels.highest
        for below, above in self._clippings:
            step = span / (below + top + above)
            codes = self.nearest(step, -lowest - step * below)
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


def least_error(trials: Iterable[tuple[Floats, ...]]) -> Floats:
    """From trials of (error, *choices), take for each group the choices with the least error."""
    errors, *choices = (np.stack(part) for part in zip(*trials, strict=True))
    winners = errors.argmin(axis=0), np.arange(errors.shape[1])
    return np.stack([choice[winners] for choice in choices])
