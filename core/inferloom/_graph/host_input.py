"""Lets the engine hand an array to a routine, whose `Batch` holds only ids."""

from collections.abc import Callable

import attrs
import numpy as np

from inferloom import ops
from inferloom._graph.builder import Node, Value
from inferloom.arrays import Floats
from inferloom.tensor import Tensor

_ZEROS = Tensor.from_array("zeros", np.zeros((2, 1)))  # a row for each of the two segment ids


def host_input(value: Value, supply: Callable[[], Floats | None]) -> list[Node]:
    """Nodes that give `value` what is supplied. A host op takes its row count from an input."""
    ids, blank = attrs.evolve(value, width=1, is_ids=True), attrs.evolve(value, width=1)
    op = ops.Op(name="hidden states", compute=lambda _: supply())
    return [
        Node(op=ops.Input(name="segments"), inputs=(), outputs=(ids,)),
        Node(op=ops.Lookup(table=_ZEROS), inputs=(ids,), outputs=(blank,)),
        Node(op=ops.Custom(op=op, settings={}), inputs=(blank,), outputs=(value,)),
    ]
