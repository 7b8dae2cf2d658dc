"""What the types of the KV cache ask of a model."""

from inferloom.backend import Plan, Settings
from inferloom.errors import BackendError

Q8_0_BLOCK = 32
"""How many values of a head share one scale in a q8_0 cache, and in a q4_0 one."""


def check_cache_types(plan: Plan, settings: Settings) -> None:
    """Refuse a q8_0 or q4_0 cache for heads that are not whole blocks."""
    quantized = sorted({settings.key_type, settings.value_type} & {"q8_0", "q4_0"})
    for size in (size for slot in plan.slots for size in (slot.head_size, slot.value_size)):
        if quantized and size % Q8_0_BLOCK:
            raise BackendError(
                f"A {quantized[0]} cache needs heads of a multiple of {Q8_0_BLOCK} values, and "
                f"this model's have {size}. Use f16."
            )
