"""Time per op."""

from collections.abc import Sequence

from inferloom.backend import OpTime
from inferloom_cpu._schedule import Phase

INT8, FLOAT32 = "int8", "float32"


def sum_times(
    phases: Sequence[Phase], times: Sequence[tuple[float, float, int, int, int]]
) -> list[OpTime]:
    totals: dict[str, OpTime] = {}
    for phase, (seconds, shared, calls, rows, experts_read) in zip(phases, times, strict=True):
        if not calls:
            continue
        matrices = [op.matrix for op in phase if op.matrix]
        reads = calls
        if experts_read:
            matrices = [stack.expert(0) for stack in matrices]
            reads, rows = experts_read, rows * phase[0].inputs[1].width
        name = "+".join(dict.fromkeys(op.label for op in phase))
        if matrices:
            types = "+".join(dict.fromkeys(matrix.type.name for matrix in matrices))
            name += f" {types} {sum(m.row_count for m in matrices)}x{matrices[0].columns}"
        total = totals.setdefault(name, OpTime(name=name))
        if matrices:
            total.arithmetic = INT8 if matrices[0].type.block_size > 1 else FLOAT32
        total.seconds += seconds
        total.serial_seconds = (total.serial_seconds or 0) + seconds - shared
        total.calls += calls
        total.weight_bytes += reads * sum(matrix.nbytes for matrix in matrices)
        total.operations += 2 * rows * sum(m.row_count * m.columns for m in matrices)
    return sorted(totals.values(), key=lambda total: -total.seconds)
