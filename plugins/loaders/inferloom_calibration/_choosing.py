"""Chooses each matrix's type, for the least expected divergence within a number of bytes."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from inferloom import Tensor
from inferloom.tensor import WeightType
from inferloom_quants import Rounding

PROBE_TYPE = "Q4_0"
"""Effects are measured with this type, which suits every row that any other does."""

_TYPES = ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "IQ4_NL", "Q5_K", "Q5_0", "Q5_1", "Q6_K", "Q8_0")
_ALIGNMENT = 32
_SAMPLED_WEIGHTS = 1 << 16


class Option(NamedTuple):
    size: int
    divergence: float
    type: str


def stored_bytes(tensor: Tensor, weight_type: WeightType) -> int:
    size = tensor.row_count * weight_type.row_bytes(tensor.columns)
    return size + -size % _ALIGNMENT


def fitting_types(tensor: Tensor, known: Mapping[str, WeightType]) -> list[WeightType]:
    """The smallest first."""
    return [known[name] for name in _TYPES if tensor.columns % known[name].block_size == 0]


def options_for(tensor: Tensor, effect: float, known: Mapping[str, WeightType]) -> list[Option]:
    """Divergence grows as the squared error, which is measured for each type on some rows."""
    count = min(tensor.row_count, max(1, _SAMPLED_WEIGHTS // tensor.columns))
    rows = np.linspace(0, tensor.row_count - 1, count).astype(int).tolist()
    sample = np.concatenate([tensor.floats(row, row + 1) for row in rows])
    rounding = Rounding.by_importance(np.ones((1, tensor.columns), np.float32))

    def error(kind: WeightType) -> float:
        return float(
            np.square(kind.dequantize(rounding.quantize(sample[None], kind)) - sample).sum()
        )

    unit = effect / (error(known[PROBE_TYPE]) or 1)
    return [
        Option(stored_bytes(tensor, kind), unit * error(kind), kind.name)
        for kind in fitting_types(tensor, known)
    ]


def choose_types(options: Mapping[str, list[Option]], budget: int) -> dict[str, str]:
    """From the smallest types on, take the step that gains the most for a byte while one fits."""
    chosen = {name: min(own) for name, own in options.items()}
    left = budget - sum(each.size for each in chosen.values())
    steps: list[tuple[float, str, Option, Option]] = []

    def offer(name: str) -> None:
        now = chosen[name]
        for each in options[name]:
            if each.size > now.size and each.divergence < now.divergence:
                gain = (now.divergence - each.divergence) / (each.size - now.size)
                heapq.heappush(steps, (-gain, name, now, each))

    for name in options:
        offer(name)
    while steps:
        _, name, start, end = heapq.heappop(steps)
        if start is chosen[name] and end.size - start.size <= left:
            chosen[name], left = end, left - (end.size - start.size)
            offer(name)
    return {name: option.type for name, option in chosen.items()}
