"""GGUF's weight types, and the recipes behind `quantize=`."""

import inferloom
from inferloom.loader import Quantization
from inferloom.tensor import WeightType
from inferloom_quants._calibrated import Rounding
from inferloom_quants._recipes import (
    QUANTIZATIONS,
    apply_for_calibration,
    apply_types,
    widen_small_tensors,
)
from inferloom_quants._types import WEIGHT_TYPES

__all__ = ["Rounding", "apply_for_calibration", "apply_types", "widen_small_tensors"]


@inferloom.hookimpl
def inferloom_weight_types() -> list[WeightType | Quantization]:
    return [*WEIGHT_TYPES.values(), *QUANTIZATIONS]
