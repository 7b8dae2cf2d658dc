"""Rounding that knows a matrix's inputs: GPTQ's method (Frantar et al., 2022), in LDLQ's form.

For inputs with the second moments `H`, a row's error `e` costs `e @ H @ e`. The columns are rounded
one after another, the most used first, and each makes up for the errors of those before it as far
as its input predicts theirs. Scales are fitted beforehand, so that order may cross the groups.
"""

from collections.abc import Callable
from typing import Self

import attrs
import numpy as np
from numpy.typing import NDArray

from inferloom.arrays import Bytes, Floats
from inferloom.tensor import WeightType
from inferloom_quants._blocks import VALUES_AT_ONCE, reciprocal
from inferloom_quants._fits import SCHEMES, Fit, Scheme
from inferloom_quants._floats import require_finite
from inferloom_quants._groups import Groups
from inferloom_quants._levels import Levels

_COLUMNS_IN_TURN = 8  # the errors of larger ranges are passed on by matrix products


@attrs.frozen
class Rounding:
    """How to round each of a stack of matrices. All arrays have one entry for each."""

    _importance: Floats
    """For each column, the cost of an error that no later column makes up for."""

    _order: NDArray[np.intp] | None = None

    _feedback: Floats | None = None
    """In that order: at `[k, j]`, the share of column `j`'s error that column `k` takes on."""

    @classmethod
    def by_importance(cls, importance: Floats) -> Self:
        """From the positive mean squares of the inputs, `[matrices, columns]`."""
        return cls(np.asarray(importance / importance.mean(axis=1, keepdims=True), np.float32))

    @classmethod
    def by_moments(cls, moments: Floats) -> Self:
        """From second moments, `[matrices, columns, columns]`, with their diagonals raised.

        Unless they are, columns take on more of the others' errors than their scales can hold.
        """
        rising = np.argsort(moments.diagonal(axis1=1, axis2=2), axis=1, kind="stable")
        importance, feedback = np.empty(rising.shape, np.float32), np.empty_like(moments)
        for index, order in enumerate(rising):
            factor = np.linalg.cholesky(moments[index].take(order, 0).take(order, 1))
            importance[index, order] = factor.diagonal() ** 2
            feedback[index] = (factor / factor.diagonal()).T[::-1, ::-1]
        return cls(importance / importance.mean(axis=1, keepdims=True), rising[:, ::-1], feedback)

    def quantize(self, weights: Floats, weight_type: WeightType) -> Bytes:
        """The rows of `[matrices, rows, columns]` as stored. A type that is not one of GGUF's
        scaled integers is rounded as usual."""
        assert weight_type.quantize is not None
        if (scheme := SCHEMES.get(weight_type.name)) is None:
            return weight_type.quantize(weights.reshape(-1, weights.shape[2]))
        require_finite(weights)
        with np.errstate(all="ignore"):
            scales, offsets, packs = self._fit(weights, scheme, weight_type.block_size)
            raised = weights if offsets is None else weights + offsets
            levels = self._round(raised, scales, scheme.levels)
        blocks = scheme.levels.codes(levels).reshape(-1, weight_type.block_size)
        stored = [
            np.concatenate(pack(np.ascontiguousarray(blocks[part].T))).T for part, pack in packs
        ]
        return np.concatenate(stored).reshape(weights.shape[0] * weights.shape[1], -1).copy()

    def _fit(
        self, weights: Floats, scheme: Scheme, block_size: int
    ) -> tuple[Floats, Floats | None, list[tuple[slice, Callable[[Bytes], list[Bytes]]]]]:
        """Each weight's scale and offset, and how each range of blocks is packed."""
        blocks = weights.reshape(-1, block_size)
        importance = np.repeat(self._importance, weights.shape[1], axis=0).reshape(blocks.shape)
        step = VALUES_AT_ONCE // block_size
        parts = [slice(start, start + step) for start in range(0, len(blocks), step)]
        fits: list[Fit] = []
        for part in parts:
            columns = np.ascontiguousarray(blocks[part].T), np.ascontiguousarray(importance[part].T)
            fits.append(
                scheme.fit(Groups(columns[0], scheme.group_size, scheme.levels, columns[1]))
            )

        def spread(by_part: list[Floats]) -> Floats:
            by_block = [each.reshape(block_size // scheme.group_size, -1).T for each in by_part]
            return np.concatenate(by_block).repeat(scheme.group_size).reshape(weights.shape)

        offsets = [fit.offsets for fit in fits if fit.offsets is not None]
        packs = [(part, fit.pack) for part, fit in zip(parts, fits, strict=True)]
        return spread([fit.scales for fit in fits]), spread(offsets) if offsets else None, packs

    def _round(self, weights: Floats, scales: Floats, levels: Levels) -> Floats:
        if self._order is None or self._feedback is None:
            return levels.round(weights * reciprocal(scales))
        matrices = np.arange(len(weights))[:, None]
        in_order = (each.swapaxes(1, 2)[matrices, self._order] for each in (weights, scales))
        rounded = np.empty_like(weights)
        rounded.swapaxes(1, 2)[matrices, self._order] = _round_in_turn(
            *in_order, feedback=self._feedback, levels=levels
        )
        return rounded


def _round_in_turn(weights: Floats, scales: Floats, *, feedback: Floats, levels: Levels) -> Floats:
    """The levels for `[matrices, columns, rows]`. It overwrites `weights` with their errors."""
    targets, factors, errors = weights.copy(), reciprocal(scales), weights

    def round_range(start: int, stop: int) -> None:
        if stop - start > _COLUMNS_IN_TURN:
            middle = (start + stop) // 2
            round_range(start, middle)
            targets[:, middle:stop] += (
                feedback[:, middle:stop, start:middle] @ errors[:, start:middle]
            )
            return round_range(middle, stop)
        for k in range(start, stop):
            target = targets[:, k : k + 1]
            if k > start:
                target += feedback[:, k : k + 1, start:k] @ errors[:, start:k]
            target *= factors[:, k : k + 1]
            errors[:, k : k + 1] -= levels.round(target) * scales[:, k : k + 1]

    round_range(0, weights.shape[1])
    return targets
