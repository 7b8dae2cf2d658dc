"""Runs the ops that plugins define."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferloom import Value, ops
from inferloom.arrays import Floats
from inferloom.errors import PluginError


def run_on_host(op: ops.Custom, inputs: Sequence[Floats], outputs: Sequence[Value]) -> list[Floats]:
    """Run a plugin's op on NumPy arrays."""
    # The plugin gets copies, since it may work in place on a value that is needed again.
    results = run_custom(op, [x.copy() for x in inputs], outputs)
    return [np.require(result, np.float32, ["C", "W"]) for result in results]


def run_custom(op: ops.Custom, inputs: Sequence[Any], outputs: Sequence[Value]) -> tuple[Any, ...]:
    """Run a plugin's kernel, or else its op, on arrays of any kind, and check what comes back."""
    returned = (op.kernel or op.op.compute)(*inputs, **op.settings)
    results = returned if isinstance(returned, tuple) else (returned,)
    shapes = [tuple(getattr(result, "shape", ())) for result in results]
    expected = [(len(inputs[0]), value.width) for value in outputs]
    if shapes != expected:
        raise PluginError(f"The op {op.op.name!r} returned shapes {shapes} instead of {expected}.")
    return results
