"""Finds the tokens that hold a given probability mass in linear time, without a full sort."""

import numpy as np
from numpy.typing import NDArray

from inferloom.arrays import Floats
from inferloom_sampling._shared import MAX_TO_SORT

# Keeps a float32's exponent and five bits of its mantissa: 32 buckets for each power of two.
_BUCKET_SHIFT = 18


def nucleus(costs: Floats, probabilities: Floats, mass: float) -> NDArray[np.intp]:
    """Index the fewest entries, lowest cost first, whose probabilities sum to at least `mass`.

    No cost may be negative. The indices come in no particular order.
    """
    if len(costs) <= MAX_TO_SORT:
        return _by_sorting(costs, probabilities, mass)
    # Non-negative floats sort like their bits, so only the bucket that crosses `mass` is sorted.
    buckets = costs.view(np.int32) >> _BUCKET_SHIFT
    totals = np.bincount(buckets, probabilities).cumsum()
    last_bucket = int(np.searchsorted(totals, mass))
    undecided = np.flatnonzero(buckets == last_bucket)
    missing = mass - (totals[last_bucket - 1] if last_bucket else 0.0)
    needed = undecided[_by_sorting(costs[undecided], probabilities[undecided], missing)]
    return np.concatenate([np.flatnonzero(buckets < last_bucket), needed])


def _by_sorting(costs: Floats, probabilities: Floats, mass: float) -> NDArray[np.intp]:
    order = np.argsort(costs, kind="stable")
    return order[: np.searchsorted(probabilities[order].cumsum(dtype=np.float64), mass) + 1]
