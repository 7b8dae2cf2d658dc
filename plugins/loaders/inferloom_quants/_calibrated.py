"""Rounding that knows a matrix's inputs: GPTQ's method (Frantar et al., 2022), in LDLQ's form.

For inputs with the second moments `H`, a row's error `e` costs `e @ H @ e`. The columns are rounded
one after another, those with the largest inputs first (GPTQ's act-order), and each makes up for the
errors of those before it as far as its input predicts theirs. The order keeps each span of 32
columns together, so that its scales can be searched once its values have taken on those errors.
A second pass then moves each value to its best level, given the errors of all the others.
"""

from collections.abc import Callable, Iterator
from typing import Self

import attrs
import numpy as np
from numpy.typing import NDArray

from inferloom.arrays import Bytes, Floats
from inferloom.tensor import WeightType
from inferloom_quants._blocks import VALUES_AT_ONCE, reciprocal
from inferloom_quants._floats import require_finite
from inferloom_quants._groups import Groups
from inferloom_quants._schemes import SCHEMES, Scheme

_SPAN = 32  # holds whole groups of every type
_COLUMNS_ONE_BY_ONE = 8  # the errors of larger ranges are passed on by matrix products


@attrs.frozen
class Rounding:
    """How to round each of a stack of matrices. All arrays have one entry for each."""

    _importance: Floats
    """For each column, the cost of an error that no later column makes up for."""

    _order: NDArray[np.intp] | None = None

    _feedback: Floats | None = None
    """In that order: at `[k, j]`, the share of column `j`'s error that column `k` takes on."""

    _couplings: Floats | None = None
    """The same for the second pass: the moments, each row divided by its diagonal."""

    @classmethod
    def by_importance(cls, importance: Floats) -> Self:
        """From the positive mean squares of the inputs, `[matrices, columns]`."""
        return cls(np.asarray(importance / importance.mean(axis=1, keepdims=True), np.float32))

    @classmethod
    def by_moments(cls, moments: Floats) -> Self:
        """From second moments, `[matrices, columns, columns]`, which must be damped.

        Undamped, columns take on more of the others' errors than their scales can hold.
        """
        diagonals = moments.diagonal(axis1=1, axis2=2)
        spans = np.broadcast_to(np.arange(diagonals.shape[1]) // _SPAN, diagonals.shape)
        span_sums = np.add.reduceat(diagonals, np.arange(0, diagonals.shape[1], _SPAN), axis=1)
        rising = np.lexsort((diagonals, spans, span_sums[:, spans[0]]))
        importance = np.empty(rising.shape, np.float32)
        feedback, couplings = np.empty_like(moments), np.empty_like(moments)
        for index, order in enumerate(rising):
            ordered = moments[index].take(order, 0).take(order, 1)
            factor = np.linalg.cholesky(ordered)
            importance[index, order] = factor.diagonal() ** 2
            np.divide(factor, factor.diagonal(), out=feedback[index].T[::-1, ::-1])
            np.divide(ordered, ordered.diagonal()[:, None], out=couplings[index][::-1, ::-1])
        importance /= importance.mean(axis=1, keepdims=True)
        return cls(importance, rising[:, ::-1], feedback, couplings)

    def quantize(self, weights: Floats, weight_type: WeightType) -> Bytes:
        """The rows of `[matrices, rows, columns]` as stored. A type that is not one of GGUF's
        scaled integers is rounded as usual."""
        assert weight_type.quantize is not None
        if (scheme := SCHEMES.get(weight_type.name)) is None:
            return weight_type.quantize(weights.reshape(-1, weights.shape[2]))
        require_finite(weights)
        size = weight_type.block_size
        parts = _in_blocks(weights, self._importance, size)
        with np.errstate(all="ignore"):
            if self._order is None or self._feedback is None or self._couplings is None:
                fields = [scheme.by_importance(*part) for part in parts]
            else:
                rough = (
                    Groups(blocks, scheme.group_size, scheme.levels, importance, roughly=True)
                    for blocks, importance in parts
                )
                units = np.hstack([scheme.scaling.units(groups) for groups in rough])
                ldlq = _Ldlq(weights, scheme, units, self._importance, self._order)
                ldlq.round(self._feedback)
                ldlq.improve(self._couplings)
                fields = [scheme.pack(units, *ldlq.by_blocks(size))]
        stored = np.concatenate([np.concatenate(part).T for part in fields])
        return stored.reshape(weights.shape[0] * weights.shape[1], -1).copy()


def _in_blocks(weights: Floats, importance: Floats, size: int) -> Iterator[tuple[Floats, Floats]]:
    """Some blocks at a time as columns, with the importance of their values."""
    blocks = weights.reshape(-1, size)
    spread = np.repeat(importance, weights.shape[1], axis=0).reshape(blocks.shape)
    for start in range(0, len(blocks), step := VALUES_AT_ONCE // size):
        part = slice(start, start + step)
        yield np.ascontiguousarray(blocks[part].T), np.ascontiguousarray(spread[part].T)


class _Ldlq:
    """The state of both passes. Its arrays end in `[matrices, columns or their groups, rows]`."""

    def __init__(
        self,
        weights: Floats,
        scheme: Scheme,
        units: Floats,
        importance: Floats,
        order: NDArray[np.intp],
    ):
        count, rows, columns = weights.shape
        self._scheme, self._importance, self._order = scheme, importance, order
        self._matrices = np.arange(count)[:, None]
        self._units = units.reshape(len(units), count, rows, -1).swapaxes(2, 3)
        shape = len(units), count, columns // scheme.group_size, rows
        self._factors = np.empty(shape, np.float32)
        # These three are in the order of rounding. A column's target becomes its level.
        self._errors = weights.swapaxes(1, 2)[self._matrices, order]
        self._targets = self._errors.copy()
        self._scales = np.empty_like(self._errors)

    def round(self, feedback: Floats) -> None:
        self._pass_over(feedback, 0, feedback.shape[1], self._choose_scales)

    def improve(self, couplings: Floats) -> None:
        """What is passed on here is the change in each column's error."""
        present = self._targets * self._scales
        self._targets = present + couplings @ self._errors
        old = self._errors
        self._errors = present
        self._pass_over(couplings, 0, couplings.shape[1], lambda _: None)
        self._errors += old

    def _pass_over(
        self, feedback: Floats, start: int, stop: int, before_span: Callable[[slice], None]
    ) -> None:
        targets, errors, width = self._targets, self._errors, stop - start
        if width == _SPAN:
            before_span(slice(start, stop))
        if width > _COLUMNS_ONE_BY_ONE:
            middle = start + (width // (2 * _SPAN) * _SPAN or width // 2)
            self._pass_over(feedback, start, middle, before_span)
            targets[:, middle:stop] += (
                feedback[:, middle:stop, start:middle] @ errors[:, start:middle]
            )
            return self._pass_over(feedback, middle, stop, before_span)
        scales = self._scales[:, start:stop]
        inverses = reciprocal(scales)
        for k in range(start, stop):
            target = targets[:, k]
            if k > start:
                target += (feedback[:, k : k + 1, start:k] @ errors[:, start:k])[:, 0]
            target *= inverses[:, k - start]
            errors[:, k] -= self._scheme.levels.round(target) * scales[:, k - start]

    def by_blocks(self, size: int) -> tuple[Floats, Bytes]:
        """The factors and the codes, with the blocks on their last axis."""
        codes = np.empty(self._targets.shape, np.uint8)
        codes[self._matrices, self._order] = self._scheme.levels.codes(self._targets)
        shape = len(self._factors), -1, size // self._scheme.group_size
        factors = self._factors.swapaxes(2, 3).reshape(shape).swapaxes(1, 2)
        return factors, np.ascontiguousarray(codes.swapaxes(1, 2).reshape(-1, size).T)

    def _choose_scales(self, span: slice) -> None:
        scheme, matrices = self._scheme, self._matrices
        count, columns, rows = self._targets.shape
        first, places = self._order[:, span].min(axis=1)[:, None], self._order[:, span] % _SPAN
        values = np.empty((_SPAN, count, rows), np.float32)
        values[places, matrices] = self._targets[:, span]
        importance = self._importance[matrices, first + np.arange(_SPAN)].T.repeat(rows, axis=1)
        groups = Groups(values.reshape(_SPAN, -1), scheme.group_size, scheme.levels, importance)

        blocks = first * self._units.shape[2] // columns
        units = groups.per_group(self._units[:, matrices, blocks].reshape(len(self._units), -1))
        factors = scheme.scaling.factors(groups, units)
        shape = len(factors), -1, count, rows
        own = first // scheme.group_size + np.arange(_SPAN // scheme.group_size)
        self._factors[:, matrices, own] = factors.reshape(shape).swapaxes(1, 2)

        scales, *offsets = (factors * units).reshape(shape)[
            :, places // scheme.group_size, matrices
        ]
        self._scales[:, span] = scales
        for offset in offsets:
            self._targets[:, span] += offset
            self._errors[:, span] += offset
