"""A library for backend plugins. It registers nothing."""

from inferloom_backend_kit._arena import Lifetime, assign_offsets
from inferloom_backend_kit._cache_types import Q8_0_BLOCK, check_cache_types
from inferloom_backend_kit._codebooks import codebook
from inferloom_backend_kit._custom_ops import run_custom, run_on_host
from inferloom_backend_kit._grouping import group_linears
from inferloom_backend_kit._matrices import stored_matrices

__all__ = [
    "Q8_0_BLOCK",
    "Lifetime",
    "assign_offsets",
    "check_cache_types",
    "codebook",
    "group_linears",
    "run_custom",
    "run_on_host",
    "stored_matrices",
]
