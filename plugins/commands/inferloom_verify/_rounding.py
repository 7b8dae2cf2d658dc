"""Gives the reference's weights the rounding that a converted file's have."""

from collections.abc import Iterable

import numpy as np

from inferloom import Checkpoint
from inferloom.arrays import Floats
from inferloom.tensor import F32

_SAMPLES = 64


def round_like(checkpoint: Checkpoint, weights: Iterable[Floats]) -> None:
    """Round the reference's matrices in place to the file's 16-bit type.

    A matrix that the file keeps in float32 is left alone. It is recognized by a sample of its
    values, since the two sides name their tensors differently.
    """
    matrices = [tensor for tensor in checkpoint.tensors.values() if len(tensor.shape) > 1]
    narrow = next((each.type for each in matrices if each.type.block_bytes == 2), None)
    if narrow is None or narrow.quantize is None:
        return
    unrounded = [each.to_numpy().ravel() for each in matrices if each.type == F32]
    float32_values = np.concatenate([np.zeros(0, np.float32), *unrounded])
    for matrix in (weight for weight in weights if weight.ndim in (2, 3)):
        sample = np.random.default_rng(0).choice(matrix.ravel(), _SAMPLES)
        if np.isin(sample, float32_values).mean() < 0.5:
            for each in matrix if matrix.ndim == 3 else [matrix]:
                each[:] = narrow.dequantize(narrow.quantize(each))
