"""Takes an op's matrices and constants from a checkpoint, and checks their shapes."""

from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from inferloom._checkpoint.weights import Weights
from inferloom.arrays import Floats
from inferloom.errors import ModelFileError
from inferloom.tensor import Tensor

Constant: TypeAlias = Tensor | ArrayLike


def weight(weights: Weights | Tensor) -> Tensor:
    return weights.weight if isinstance(weights, Weights) else weights


def matrix(weights: Weights | Tensor) -> Tensor:
    tensor = weight(weights)
    if len(tensor.shape) > 2:
        raise ModelFileError(f"{tensor.name} has shape {list(tensor.shape)}, not a matrix's.")
    return tensor


def stack(weights: Weights | Tensor, experts: int, router: str) -> Tensor:
    tensor = weight(weights)
    if len(tensor.shape) != 3 or tensor.shape[0] != experts:
        raise ModelFileError(
            f"{router} chooses among {experts} experts, but {tensor.name} has shape "
            f"{list(tensor.shape)}, not that of {experts} matrices."
        )
    return tensor


def array(tensor: Tensor, *shape: int) -> Floats:
    if tensor.shape != shape:
        raise ModelFileError(
            f"{tensor.name} has shape {list(tensor.shape)}; {list(shape)} is needed."
        )
    return tensor.to_numpy()


def row(constant: Constant) -> Floats:
    values = constant.to_numpy() if isinstance(constant, Tensor) else constant
    return np.asarray(values, np.float32).reshape(-1)


def bias(weights: Weights | Tensor, *shape: int) -> Floats | None:
    tensor = weights.bias if isinstance(weights, Weights) else None
    return None if tensor is None else array(tensor, *shape)


def scale(weights: Weights | Tensor, matrices: int = 1) -> Floats | None:
    """A value for each matrix. One that stands alone serves them all."""
    tensor = weights.scale if isinstance(weights, Weights) else None
    if tensor is None:
        return None
    return np.full(matrices, array(tensor, 1 if tensor.shape == (1,) else matrices), np.float32)
