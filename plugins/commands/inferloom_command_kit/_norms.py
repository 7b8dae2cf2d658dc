"""llama.cpp's ways to scale an embedding, by the numbers of `--embd-normalize`."""

import numpy as np

from inferloom.arrays import Floats

NO_NORM, INT16_RANGE = -1, 0

_INT16_PEAK = 32760


def normalized(vectors: Floats, norm: int) -> Floats:
    """Scale along the last axis. A number above 0 is a p-norm, and zeros stay zeros."""
    if norm == NO_NORM:
        return vectors
    # Dividing by the peak first keeps high powers within range.
    vectors = _divided(vectors, np.inf)
    return vectors * _INT16_PEAK if norm == INT16_RANGE else _divided(vectors, norm)


def _divided(vectors: Floats, norm: float) -> Floats:
    lengths = np.linalg.norm(vectors, norm, axis=-1, keepdims=True)
    return (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float32)
