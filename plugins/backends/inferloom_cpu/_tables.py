"""Huge embedding tables, which stay in their files. A step reads only the rows that it names."""

import numpy as np

from inferloom import ops
from inferloom.arrays import Floats, Ints
from inferloom.backend import Plan
from inferloom.errors import InvalidInput
from inferloom.tensor import Tensor

LARGEST_LOADED_BYTES = 512 << 20

_ROWS_AT_ONCE = 8  # so that the temporaries of dequantizing stay in the processor's cache


def tables_in_files(plan: Plan) -> set[Tensor]:
    """The huge matrices that are only ever looked up."""
    used = [node.op for routine in plan.routines.values() for node in routine.nodes]
    tables = {op.table for op in used if isinstance(op, ops.Lookup)}
    tables -= {op.weight for op in used if isinstance(op, ops.Linear)}
    return {table for table in tables if table.nbytes > LARGEST_LOADED_BYTES}


def look_up(table: Tensor, ids: Ints, out: Floats) -> None:
    rows: list[int] = ids.tolist()
    for row in rows:
        if not 0 <= row < table.row_count:
            raise InvalidInput(
                f"The id {row} is out of range: it must be from 0 to {table.row_count - 1}."
            )
    stored = np.empty((len(rows), table.row_bytes), np.uint8)
    for index, row in enumerate(rows):
        stored[index] = table.read(row, row + 1)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        out[start : start + _ROWS_AT_ONCE] = table.type.dequantize(
            stored[start : start + _ROWS_AT_ONCE]
        )
