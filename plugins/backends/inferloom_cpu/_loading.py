"""Creates a machine with its weights: packed into memory if they fit, or mapped from a copy."""

import mmap
from collections.abc import Sequence

from inferloom.backend import Plan, Settings
from inferloom.errors import BackendError, ModelTooLarge
from inferloom.tensor import Tensor
from inferloom_cpu import _native, _weights
from inferloom_cpu._limits import ADDRESS_SPACE, fits_in_memory, private_room
from inferloom_cpu._mapped import map_weights
from inferloom_cpu._messages import gigabytes

_MAP_IT = "Leave them on disk with mapped=True, or use a smaller quantization."
_RAISE_IT = "That limit applies with mapped=True too. Raise it, or use a smaller quantization."


def load_machine(
    matrices: Sequence[Tensor],
    plan: Plan,
    settings: Settings,
    instruction_set: str,
    threads: int,
) -> "_native.Machine":
    def create(weights: mmap.mmap | None = None, *, is_cold: bool = False) -> "_native.Machine":
        try:
            return _native.create(
                instruction_set,
                threads,
                [_weights.packed_shape(matrix) for matrix in matrices],
                [(s.kv_heads, s.head_size, s.value_size, s.kind == "window") for s in plan.slots],
                list(plan.states),
                _cache_type(settings.key_type, matrices),
                _cache_type(settings.value_type, matrices),
                weights,
                is_cold,
            )
        except ValueError as error:
            raise BackendError(str(error)) from None

    try:
        size = _weights.offsets(matrices, instruction_set)[-1]
    except ValueError as error:
        raise BackendError(str(error)) from None
    try:
        if settings.mapped and matrices:
            is_cold = not fits_in_memory(size)
            weights = map_weights(matrices, instruction_set, threads, is_cold=is_cold)
            return create(weights, is_cold=is_cold)
        _check_fit(size)
        machine = create()
        _weights.pack_matrices(machine, matrices, threads)
        return machine
    except MemoryError:
        advice = "Use fewer threads." if settings.mapped else _MAP_IT
        raise ModelTooLarge(
            f"There is no memory to load {gigabytes(size)} of weights with threads={threads}. "
            + advice
        ) from None


def _cache_type(name: str, matrices: Sequence[Tensor]) -> int:
    """Where products round their inputs to 8 bits, attention may round its own to 16.

    One quantized matrix decides it, so that loading an adapter's floats changes no bit.
    """
    if name == "f16" and any(matrix.type.block_size > 1 for matrix in matrices):
        name = "i16"
    number: int = getattr(_native, f"CACHE_{name.upper()}")
    return number


def _check_fit(size: int) -> None:
    """Linux grants more memory than it has, and kills the process once that is used."""
    room = private_room()
    if size > room.size:
        raise ModelTooLarge(
            f"The weights take {gigabytes(size)}, but {room.bound} leaves "
            f"{gigabytes(room.size)}. {_RAISE_IT if room.bound == ADDRESS_SPACE else _MAP_IT}"
        )
