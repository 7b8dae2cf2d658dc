"""Quantizes with an importance matrix alone, which weights the scales and runs no model."""

import logging
from collections.abc import Mapping

import attrs
import numpy as np

from inferloom import Checkpoint, Tensor
from inferloom.arrays import Bytes, Floats
from inferloom.errors import InvalidInput
from inferloom_calibration._late_weights import Matrix
from inferloom_calibration._moments import Importance
from inferloom_calibration._rounding import quantize_rows
from inferloom_quants import Rounding

_FLOOR = 0.1  # every column gets this share of the median importance

_log = logging.getLogger("inferloom.calibration")


def weighted(
    source: Checkpoint, plain: Checkpoint, importance: Mapping[str, Importance], name: str
) -> Checkpoint:
    """A lazy view with the types of `plain`."""
    changes = {}
    for key, found in importance.items():
        if (tensor := source.tensors.get(key)) is None:
            raise InvalidInput(f"{name} is for another model: {source.source} has no {key!r:.80}.")
        experts = tensor.shape[0] if len(tensor.shape) == 3 else 1
        if found.sums.size != experts * tensor.columns or len(found.counts) not in (1, experts):
            raise InvalidInput(
                f"{name} is for another model: it has {found.sums.size:,} values for {key}, "
                f"not {experts * tensor.columns:,}."
            )
        if (wanted := plain.tensors[key]).type != tensor.type and wanted.type.block_size > 1:
            changes[key] = _weighted(Matrix(tensor, wanted), found.sums.reshape(experts, -1))
    missing = [
        key
        for key, tensor in plain.tensors.items()
        if tensor.type.block_size > 1 and key not in importance and "blk." in key
    ]
    if missing:
        _log.warning(
            "%s has nothing for %d matrices, such as %s. They are rounded without it.",
            name,
            len(missing),
            missing[0],
        )
    return plain.with_tensors(changes)


def _weighted(matrix: Matrix, sums: Floats) -> Tensor:
    usual = np.median(sums, axis=1, keepdims=True)
    importance = sums + np.where(usual > 0, _FLOOR * usual, sums.mean(axis=1, keepdims=True))
    importance[~importance.any(axis=1)] = 1  # an expert that the text never reached
    rows = matrix.source.row_count // len(sums)

    def read(start: int, stop: int) -> Bytes:
        parts = [
            quantize_rows(
                matrix,
                Rounding.by_importance(importance[expert : expert + 1]),
                max(start, expert * rows),
                min(stop, (expert + 1) * rows),
            )
            for expert in range(start // rows, -(-stop // rows))
        ]
        return np.concatenate(parts)

    return attrs.evolve(matrix.current, read=read)
