"""The KV cache. Page `p` is the rows from `p * page_size` on."""

import torch
from torch import Tensor

from inferloom.backend import Slot
from inferloom_backend_kit import Q8_0_BLOCK

_ELEMENT_TYPES = {"f32": torch.float32, "f16": torch.float16, "q8_0": torch.int8}


class CacheRows:
    """One slot's keys, or its values."""

    def __init__(self, slot: Slot, cache_type: str, device: torch.device):
        width = slot.kv_heads * slot.head_size
        self._quantized = cache_type == "q8_0"
        self._planes = [torch.empty(0, width, dtype=_ELEMENT_TYPES[cache_type], device=device)]
        if self._quantized:
            scales = torch.empty(0, width // Q8_0_BLOCK, dtype=torch.float16, device=device)
            self._planes.append(scales)

    def reserve(self, count: int) -> None:
        for index, old in enumerate(self._planes):
            if count > len(old):
                self._planes[index] = old.new_empty(max(count, len(old) * 3 // 2), old.shape[1])
                self._planes[index][: len(old)] = old

    def copy(self, source: slice, destination: slice) -> None:
        for plane in self._planes:
            plane[destination] = plane[source]

    def write(self, indices: Tensor, rows: Tensor) -> None:
        parts = _quantize(rows) if self._quantized else (rows,)
        for plane, part in zip(self._planes, parts, strict=True):
            plane[indices] = part.to(plane.dtype)

    def read(self, indices: Tensor) -> Tensor:
        rows = self._planes[0].index_select(0, indices).float()
        if self._quantized:
            scales = self._planes[1].index_select(0, indices)
            torch.unflatten(rows, 1, (-1, Q8_0_BLOCK)).mul_(scales[..., None])
        return rows


def _quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    blocks = torch.unflatten(rows, 1, (-1, Q8_0_BLOCK))
    scales = blocks.abs().amax(dim=2) / 127
    divisors = scales.clamp(min=torch.finfo(rows.dtype).tiny)
    return (blocks / divisors[..., None]).round_().flatten(1), scales
