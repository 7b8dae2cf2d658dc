"""Gives the reference's weights the rounding that a converted file's have."""

from collections.abc import Iterable

import numpy as np

from inferloom import Checkpoint
from inferloom.arrays import Floats

_SAMPLES = 64


def round_like(checkpoint: Checkpoint, weights: Iterable[Floats]) -> None:
    """Round matrices in place to the file's 16-bit type, but for those that it keeps in float32.

    Those are known by their values, since their names differ.
    """
    matrices = [tensor for tensor in checkpoint.tensors.values() if len(tensor.shape) == 2]
    narrow = next((each.type for each in matrices if each.type.block_bytes == 2), None)
    if narrow is None or narrow.quantize is None:
        return
    exact = [each.to_numpy().ravel() for each in matrices if each.type is not narrow]
    kept = np.concatenate([np.zeros(0, np.float32), *exact])
    for matrix in (weight for weight in weights if weight.ndim == 2):
        sample = np.random.default_rng(0).choice(matrix.ravel(), _SAMPLES)
        if np.isin(sample, kept).mean() < 0.5:
            matrix[:] = narrow.dequantize(narrow.quantize(matrix))
