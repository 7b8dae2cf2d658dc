"""Time per op."""

from collections.abc import Sequence

import attrs

from inferloom_cpu import _native
from inferloom_cpu._schedule import Stage


@attrs.define(kw_only=True)
class OpTime:
    """All the stages of one kind. Bytes and operations are counted for matrix products only."""

    name: str
    seconds: float = 0.0
    calls: int = 0
    weight_bytes: int = 0
    operations: int = 0
    """A multiplication and an addition count as two."""


def sum_times(stages: Sequence[Stage], times: Sequence[tuple[float, int, int]]) -> list[OpTime]:
    totals: dict[str, OpTime] = {}
    for stage, (seconds, calls, rows) in zip(stages, times, strict=True):
        if not calls:
            continue
        matrices = [op.matrix for op in stage if op.opcode == _native.LINEAR and op.matrix]
        name = "+".join(dict.fromkeys(op.label for op in stage))
        if matrices:
            types = "+".join(dict.fromkeys(matrix.type.name for matrix in matrices))
            name += f" {types} {sum(m.row_count for m in matrices)}x{matrices[0].columns}"
        total = totals.setdefault(name, OpTime(name=name))
        total.seconds += seconds
        total.calls += calls
        total.weight_bytes += calls * sum(matrix.nbytes for matrix in matrices)
        total.operations += 2 * rows * sum(m.row_count * m.columns for m in matrices)
    return sorted(totals.values(), key=lambda total: -total.seconds)
