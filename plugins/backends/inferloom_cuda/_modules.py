"""The modules that a plan needs. The plain ones can run it alone; a fast one replaces some."""

from collections.abc import Iterator
from typing import TypeAlias

from inferloom import ops
from inferloom.backend import Plan, Settings
from inferloom.tensor import Tensor
from inferloom_cuda import _attention, _formats, _recurrence
from inferloom_cuda._cache import uncached_type
from inferloom_cuda._cublas import CUBLAS_KERNELS
from inferloom_cuda._experts import ROUTING_KERNELS
from inferloom_cuda._readout import READOUT_KERNELS, TOP_K_KERNELS
from inferloom_cuda._sources import ROW_KERNELS, Module

Use: TypeAlias = Tensor | tuple[ops.Attention, str, str] | None
"""What a fast module serves: a matrix, or attention with its types of keys and values."""


def plain_modules(plan: Plan) -> set[Module]:
    modules = set()
    for op, _ in _ops(plan):
        match op:
            case ops.Input():
                modules |= {ROW_KERNELS, READOUT_KERNELS}
            case ops.Lookup(table=matrix) | ops.Linear(weight=matrix):
                modules |= {_formats.plain_kernels(_type_name(matrix)), CUBLAS_KERNELS}
            case ops.ExpertLinear():
                modules |= {_formats.plain_kernels(_type_name(op.weight)), ROUTING_KERNELS}
            case ops.Route():
                modules.add(ROUTING_KERNELS)
            case ops.Store():
                modules.add(_attention.STORE_KERNELS)
            case ops.Attention():
                modules |= {_attention.STORE_KERNELS, _attention.plain_attention_kernels(op)}
            case ops.Convolution():
                modules.add(_recurrence.CONVOLUTION_KERNELS)
            case ops.Scan():
                modules.add(_recurrence.scan_kernels(op.key_size))
    return modules


def fast_modules(plan: Plan, settings: Settings) -> dict[Module, Use]:
    """Each with one of its uses. Of matrices it is the largest: a small one may be all zeros."""
    uses: dict[Module, Use] = {}
    matrices: list[Tensor] = []
    for op, is_cached in _ops(plan):
        if isinstance(op, ops.Input):
            uses[TOP_K_KERNELS] = None
        elif isinstance(op, ops.Linear | ops.ExpertLinear):
            matrices.append(op.weight)
        elif isinstance(op, ops.Attention):
            types = settings.key_type, settings.value_type
            types = types if is_cached else (uncached_type(settings), uncached_type(settings))
            if module := _attention.tensor_attention_kernels(op, *types):
                uses[module] = (op, *types)
    for matrix in sorted(matrices, key=lambda each: each.nbytes):
        name = _type_name(matrix)
        if name != "F32":  # which is to stay exact
            uses[_formats.tensor_kernels(name)] = matrix
        if _formats.is_block_type(name):
            uses[_formats.vector_kernels(name)] = matrix
    return uses


def _ops(plan: Plan) -> Iterator[tuple[object, bool]]:
    """Each with whether it uses the cache's pages."""
    for routine in plan.routines.values():
        for node in routine.nodes:
            match node.op:
                case ops.CachedAttention(attention=inner) | ops.Stateful(op=inner):
                    yield inner, True
                case op:
                    yield op, False


def _type_name(matrix: Tensor) -> str:
    known = matrix.type.name in _formats.KNOWN_TYPES
    return matrix.type.name if known else _formats.FALLBACK_TYPE
