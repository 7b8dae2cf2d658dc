"""What several backends have to do alike."""

import logging
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from inferloom import ops
from inferloom._graph.builder import Value
from inferloom.arrays import Floats
from inferloom.backend import Plan, Settings
from inferloom.errors import BackendError, PluginError
from inferloom.tensor import Tensor, WeightType

Q8_0_BLOCK = 32

_log = logging.getLogger("inferloom.backend")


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


def check_cache_types(plan: Plan, settings: Settings) -> None:
    if "q8_0" not in (settings.key_type, settings.value_type):
        return
    for slot in plan.slots:
        if slot.head_size % Q8_0_BLOCK:
            raise BackendError(
                f"A q8_0 cache needs heads of a multiple of {Q8_0_BLOCK} values, and this model's "
                f"have {slot.head_size}. Use f16."
            )


def stored_matrices(
    plan: Plan, known_types: Container[str], fallback: WeightType
) -> Mapping[Tensor, Tensor]:
    """Map each of a plan's matrices to itself, or to `fallback` if its type has no kernel."""
    tensors = dict.fromkeys(
        op.weight if isinstance(op, ops.Linear) else op.table
        for routine in plan.routines.values()
        for node in routine.nodes
        if isinstance(op := node.op, ops.Linear | ops.Lookup)
    )
    unknown = {tensor.type.name for tensor in tensors if tensor.type.name not in known_types}
    if unknown:
        _log.warning(
            "This backend has no kernels for %s, so those weights are held as %s, "
            "which is slower and takes more memory.",
            ", ".join(sorted(unknown)),
            fallback.name,
        )
    return {
        tensor: tensor.converted(fallback) if tensor.type.name in unknown else tensor
        for tensor in tensors
    }
