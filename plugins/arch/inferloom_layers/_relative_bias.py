"""T5's learned bias on attention scores, by the distance from a query to its key."""

import math

import numpy as np

from inferloom import Config, Tensor
from inferloom.arrays import Floats
from inferloom.errors import ModelFileError

_MAX_DISTANCE = 1 << 16


def relative_bias(table: Tensor, c: Config, *, two_sided: bool) -> Floats:
    """Spread a table `[buckets, heads]` over the distances, up to where the last bucket starts.

    Near keys have a bucket each; farther ones share buckets that widen logarithmically.
    """
    reach = c.integer("inferloom.relative_max_distance", 128)
    buckets = table.row_count // 2 if two_sided else table.row_count
    exact = buckets // 2
    if len(table.shape) != 2 or not 0 < exact < reach <= _MAX_DISTANCE:
        raise ModelFileError(
            f"{table.name} {list(table.shape)} cannot spread its buckets over {reach:,} "
            f"positions (the limit is {_MAX_DISTANCE:,})."
        )
    offsets = np.arange(-reach, reach + 1)
    distances = np.abs(offsets) if two_sided else np.maximum(-offsets, 0)
    # The reference rounds to float32 at each step, which decides the distances on a bucket's edge.
    ratios = np.maximum(distances, exact).astype(np.float32) / exact
    shares = np.log(ratios, dtype=np.float64).astype(np.float32) / math.log(reach / exact)
    far = np.minimum(exact + (shares * (buckets - exact)).astype(int), buckets - 1)
    bucket = np.where(distances < exact, distances, far)
    if two_sided:
        bucket += buckets * (offsets > 0)
    return table.to_numpy()[bucket].T
