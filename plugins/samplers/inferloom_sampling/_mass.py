"""Finds the head of a distribution in linear time, however flat it is."""

import numpy as np
from numpy.typing import NDArray

from inferloom.arrays import Floats
from inferloom_sampling._shared import FEW_TO_SORT

# What is left of a float32 is its exponent and five more bits: 32 buckets for each power of two.
_BUCKET_SHIFT = 18


def cheapest_reaching(costs: Floats, probabilities: Floats, mass: float) -> NDArray[np.intp]:
    """Index the fewest entries, cheapest first, whose probabilities sum to at least `mass`.

    No cost may be negative. The indices come in no particular order.
    """
    if len(costs) <= FEW_TO_SORT:
        return _by_sorting(costs, probabilities, mass)
    # Floats that are not negative order as their bits do, so only one bucket needs sorting.
    buckets = costs.view(np.int32) >> _BUCKET_SHIFT
    totals = np.bincount(buckets, probabilities).cumsum()
    edge = int(np.searchsorted(totals, mass))
    undecided = np.flatnonzero(buckets == edge)
    missing = mass - (totals[edge - 1] if edge else 0.0)
    needed = undecided[_by_sorting(costs[undecided], probabilities[undecided], missing)]
    return np.concatenate([np.flatnonzero(buckets < edge), needed])


def _by_sorting(costs: Floats, probabilities: Floats, mass: float) -> NDArray[np.intp]:
    order = np.argsort(costs, kind="stable")
    return order[: np.searchsorted(probabilities[order].cumsum(dtype=np.float64), mass) + 1]
