"""A plan's matrices and constant rows on the device, sent once for all of its routines."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from inferloom.backend import Plan
from inferloom.registry import discover
from inferloom.tensor import Tensor, WeightType
from inferloom_backend_kit import codebook, stored_matrices
from inferloom_cuda._device import NULL, Address, Device
from inferloom_cuda._formats import FALLBACK_TYPE, KNOWN_TYPES
from inferloom_cuda._matrices import Matrix


class Weights:
    def __init__(self, device: Device, plan: Plan):
        self._device = device
        self._stored = stored_matrices(plan, KNOWN_TYPES, discover().weight_types[FALLBACK_TYPE])
        self._matrices: dict[tuple[Tensor, ...], Matrix] = {}
        self._constants: dict[bytes, Address] = {}
        device.require_memory(sum(stored.nbytes for stored in self._stored.values()), "the weights")

    def type_of(self, tensor: Tensor) -> WeightType:
        return self._stored[tensor].type

    def matrix(self, tensors: Sequence[Tensor]) -> Matrix:
        key = tuple(tensors)
        if key not in self._matrices:
            stored = [self._stored[tensor] for tensor in key]
            entries = self.constant(codebook(stored[0].type.name))
            self._matrices[key] = Matrix(self._device, stored, entries)
        return self._matrices[key]

    def constant(self, values: NDArray[np.float32 | np.int8] | None) -> Address:
        if values is None:
            return NULL
        key = values.tobytes()
        if key not in self._constants:
            self._constants[key] = self._device.allocate(values.nbytes, "a constant")
            self._device.upload(self._constants[key], values)
        return self._constants[key]
