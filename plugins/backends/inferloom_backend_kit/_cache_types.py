"""What the types of the KV cache ask of a model."""

from inferloom.backend import Plan, Settings
from inferloom.errors import BackendError

Q8_0_BLOCK = 32
"""How many values of a head share one scale in a q8_0 cache."""


def check_cache_types(plan: Plan, settings: Settings) -> None:
    """Refuse a q8_0 cache for heads that are not whole blocks."""
    if "q8_0" not in (settings.key_type, settings.value_type):
        return
    for size in (size for slot in plan.slots for size in (slot.head_size, slot.value_size)):
        if size % Q8_0_BLOCK:
            raise BackendError(
                f"A q8_0 cache needs heads of a multiple of {Q8_0_BLOCK} values, and this model's "
                f"have {size}. Use f16."
            )
