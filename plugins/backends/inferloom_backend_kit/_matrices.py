"""Finds a plan's matrices, and the type in which a backend will store each."""

import logging
from collections.abc import Container, Mapping

from inferloom import ops
from inferloom.backend import Plan
from inferloom.tensor import Tensor, WeightType

_log = logging.getLogger("inferloom.backend")


def stored_matrices(
    plan: Plan, known_types: Container[str], fallback: WeightType
) -> Mapping[Tensor, Tensor]:
    """Map each of a plan's matrices to itself, or to `fallback` if its type has no kernel."""
    tensors = dict.fromkeys(
        op.table if isinstance(op, ops.Lookup) else op.weight
        for routine in plan.routines.values()
        for node in routine.nodes
        if isinstance(op := node.op, ops.Linear | ops.ExpertLinear | ops.Lookup)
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
