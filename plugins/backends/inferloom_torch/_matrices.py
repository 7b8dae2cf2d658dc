"""Weights on the device, and the products and lookups that read them."""

import math
from collections.abc import Iterable, Iterator
from typing import Protocol

import attrs
import torch
from torch import Tensor
from torch.nn import functional

import inferloom
from inferloom.tensor import WeightType
from inferloom_torch._blocks import DEQUANTIZERS
from inferloom_torch._device import free_bytes

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
KNOWN_TYPES = frozenset(_FLOAT_TYPES | DEQUANTIZERS)

# How many weights are dequantized at once: a CPU wants them in its cache, and an accelerator
# wants few launches.
_CPU_SLICE = 1 << 20
_ACCELERATOR_SLICE = 1 << 26


class Matrix(Protocol):
    def multiply(self, x: Tensor) -> Tensor:
        """Return `x @ self.T`, in float32."""

    def lookup(self, ids: Tensor) -> Tensor: ...

    def rows(self, start: int, stop: int) -> "Matrix":
        """View some rows, such as one expert's."""


@attrs.frozen(eq=False)
class FloatMatrix:
    """Is multiplied in the type in which it is held."""

    _values: Tensor

    def multiply(self, x: Tensor) -> Tensor:
        dtype = self._values.dtype
        if dtype == torch.float32:
            return _product(x, self._values)
        # Rows are scaled to at most 1, since T5's activations and products overflow float16.
        maxima = x.abs().amax(dim=1, keepdim=True).clamp_(min=torch.finfo(x.dtype).tiny)
        return functional.linear((x / maxima).to(dtype), self._values) * maxima

    def lookup(self, ids: Tensor) -> Tensor:
        return self._values.index_select(0, ids).float()

    def rows(self, start: int, stop: int) -> Matrix:
        return FloatMatrix(self._values[start:stop])


@attrs.frozen(eq=False)
class PackedMatrix:
    """Stays as it is in the file, and is dequantized a slice at a time at each use."""

    _bytes: Tensor
    _type: WeightType

    def multiply(self, x: Tensor) -> Tensor:
        dtype = torch.float16 if has_fast_halves(x.device) else torch.float32
        parts = [FloatMatrix(rows).multiply(x) for rows in self.slices(dtype)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def lookup(self, ids: Tensor) -> Tensor:
        return self._dequantize(self._bytes.index_select(0, ids))

    def rows(self, start: int, stop: int) -> Matrix:
        return PackedMatrix(self._bytes[start:stop], self._type)

    def slices(self, dtype: torch.dtype) -> Iterator[Tensor]:
        columns = self._bytes.shape[1] // self._type.block_bytes * self._type.block_size
        budget = _CPU_SLICE if self._bytes.is_cpu else _ACCELERATOR_SLICE
        for rows in torch.split(self._bytes, max(1, budget // columns)):
            yield self._dequantize(rows).to(dtype)

    def _dequantize(self, rows: Tensor) -> Tensor:
        blocks = rows.view(-1, self._type.block_bytes)
        return DEQUANTIZERS[self._type.name](blocks).view(len(rows), -1)


def has_room_for_halves(tensors: Iterable[inferloom.Tensor], device: torch.device) -> bool:
    """Whether all may be kept as float16, with as much again left for the cache and the steps."""
    size = sum(max(tensor.nbytes, 2 * tensor.row_count * tensor.columns) for tensor in tensors)
    return has_fast_halves(device) and 2 * size <= (free_bytes(device) or 0)


def load_matrix(tensor: inferloom.Tensor, device: torch.device, *, as_halves: bool) -> Matrix:
    name, stored = tensor.type.name, _upload(tensor, device)
    if name == "F32" or (name in _FLOAT_TYPES and has_fast_halves(device)):
        return FloatMatrix(stored.view(_FLOAT_TYPES[name]))
    packed = PackedMatrix(stored, tensor.type)
    return FloatMatrix(torch.cat([*packed.slices(torch.float16)])) if as_halves else packed


def _product(x: Tensor, weights: Tensor) -> Tensor:
    if len(x) > 1 or not x.is_cpu:
        return functional.linear(x, weights)
    # MKL gives a matrix-vector product one thread on AMD's processors, but shares out a batch.
    parts = math.gcd(len(weights), torch.get_num_threads())
    return torch.bmm(weights.view(parts, -1, x.shape[1]), x.T.expand(parts, -1, 1)).view(1, -1)


def has_fast_halves(device: torch.device) -> bool:
    """On most CPUs, Torch multiplies 16-bit matrices many times slower than float32 ones."""
    return device.type != "cpu"


def _upload(tensor: inferloom.Tensor, device: torch.device) -> Tensor:
    matrix = torch.empty(tensor.row_count, tensor.row_bytes, dtype=torch.uint8, device=device)
    for start, stop in tensor.row_ranges():
        # The copy is aligned and writable, which Torch asks for and a mapped file is not.
        matrix[start:stop] = torch.from_numpy(tensor.read(start, stop).copy())
    return matrix
