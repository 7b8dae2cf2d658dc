"""A plan's matrices and constant rows on the device, sent once for all of its routines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferloom.backend import Plan
from inferloom.registry import discover
from inferloom.tensor import Tensor, WeightType
from inferloom_backend_kit import codebook, stored_matrices
from inferloom_cuda._device import NULL, Address, Device
from inferloom_cuda._formats import FALLBACK_TYPE, KNOWN_TYPES
from inferloom_cuda._matrices import Matrix


class _Place(NamedTuple):
    """A tensor's rows in the matrix of that number."""

    matrix: int
    start: int
    stop: int


_UNPLACED = _Place(-1, 0, 0)


class Weights:
    """Each tensor is sent once, so the first routine that uses it decides its neighbours."""

    def __init__(self, device: Device, plan: Plan):
        self._device = device
        self._stored = stored_matrices(plan, KNOWN_TYPES, discover().weight_types[FALLBACK_TYPE])
        self._matrices: list[Matrix] = []
        self._places: dict[Tensor, _Place] = {}
        self._constants: dict[bytes, Address] = {}
        device.require_memory(sum(stored.nbytes for stored in self._stored.values()), "the weights")

    def type_of(self, tensor: Tensor) -> WeightType:
        return self._stored[tensor].type

    def joinable(self, tensors: Sequence[Tensor]) -> list[list[int]]:
        """Divide tensors of one type and width into runs that `matrix` takes, as their indices."""
        places = [self._places.get(tensor, _UNPLACED) for tensor in tensors]
        runs: list[list[int]] = []
        end = None
        for index in sorted(range(len(places)), key=places.__getitem__):
            matrix, start, stop = places[index]
            if (matrix, start) != end:
                runs.append([])
            runs[-1].append(index)
            end = matrix, stop
        return runs

    def matrix(self, tensors: Sequence[Tensor]) -> Matrix:
        """The rows of one tensor, or of a run from `joinable`."""
        if tensors[0] not in self._places:
            self._upload(tensors)
        number, start, _ = self._places[tensors[0]]
        return self._matrices[number].part(start, sum(tensor.row_count for tensor in tensors))

    def constant(self, values: NDArray[np.float32 | np.int8] | None) -> Address:
        if values is None:
            return NULL
        key = values.tobytes()
        if key not in self._constants:
            self._constants[key] = self._device.allocate(values.nbytes, "a constant")
            self._device.upload(self._constants[key], values)
        return self._constants[key]

    def _upload(self, tensors: Sequence[Tensor]) -> None:
        stored, start = [self._stored[tensor] for tensor in tensors], 0
        for tensor in tensors:
            place = _Place(len(self._matrices), start, start + tensor.row_count)
            self._places.setdefault(tensor, place)
            start = place.stop
        entries = self.constant(codebook(stored[0].type.name))
        self._matrices.append(Matrix.upload(self._device, stored, entries))
