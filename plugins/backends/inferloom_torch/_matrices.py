"""Weights on the device, and the products and lookups that read them."""

import math
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

import inferloom
from inferloom_torch._blocks import DEQUANTIZERS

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


class FloatMatrix:
    def __init__(self, tensor: inferloom.Tensor, device: torch.device, dtype: torch.dtype):
        self._values = _upload(tensor, device, _FLOAT_TYPES[tensor.type.name], dtype)

    def multiply(self, x: Tensor) -> Tensor:
        dtype = self._values.dtype
        if dtype == torch.float32:
            return _product(x, self._values)
        # Rows are scaled to at most 1, since T5's activations and products overflow float16.
        maxima = x.abs().amax(dim=1, keepdim=True).clamp_(min=torch.finfo(x.dtype).tiny)
        return functional.linear((x / maxima).to(dtype), self._values) * maxima

    def lookup(self, ids: Tensor) -> Tensor:
        return self._values.index_select(0, ids).float()


class QuantizedMatrix:
    """Stays as it is in the file, and is dequantized a slice at a time at each use."""

    def __init__(self, tensor: inferloom.Tensor, device: torch.device):
        self._rows = _upload(tensor, device, torch.uint8, torch.uint8)
        self._type = tensor.type
        budget = _CPU_SLICE if device.type == "cpu" else _ACCELERATOR_SLICE
        self._slices = torch.split(self._rows, max(1, budget // tensor.columns))

    def multiply(self, x: Tensor) -> Tensor:
        parts = [_product(x, self._dequantize(rows)) for rows in self._slices]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def lookup(self, ids: Tensor) -> Tensor:
        return self._dequantize(self._rows.index_select(0, ids))

    def _dequantize(self, rows: Tensor) -> Tensor:
        blocks = rows.view(-1, self._type.block_bytes)
        return DEQUANTIZERS[self._type.name](blocks).view(len(rows), -1)


def load_matrix(tensor: inferloom.Tensor, device: torch.device) -> Matrix:
    if tensor.type.name in DEQUANTIZERS:
        return QuantizedMatrix(tensor, device)
    dtype = _FLOAT_TYPES[tensor.type.name] if _has_fast_halves(device) else torch.float32
    return FloatMatrix(tensor, device, dtype)


def _product(x: Tensor, weights: Tensor) -> Tensor:
    if len(x) > 1 or not x.is_cpu:
        return functional.linear(x, weights)
    # MKL gives a matrix-vector product one thread on AMD's processors, but shares out a batch.
    parts = math.gcd(len(weights), torch.get_num_threads())
    return torch.bmm(weights.view(parts, -1, x.shape[1]), x.T.expand(parts, -1, 1)).view(1, -1)


def _has_fast_halves(device: torch.device) -> bool:
    """On most CPUs, Torch multiplies 16-bit matrices many times slower than float32 ones."""
    return device.type != "cpu"


def _upload(
    tensor: inferloom.Tensor, device: torch.device, stored: torch.dtype, dtype: torch.dtype
) -> Tensor:
    shape = (tensor.row_count, tensor.row_bytes // stored.itemsize)
    matrix = torch.empty(shape, dtype=dtype, device=device)
    for start, stop in tensor.row_ranges():
        # The copy is aligned and writable, which Torch asks for and a mapped file is not.
        matrix[start:stop] = torch.from_numpy(tensor.read(start, stop).copy()).view(stored)
    return matrix
