"""The KV cache and recurrent state, in tensors whose first index is the page."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from inferloom.arrays import Bytes
from inferloom.backend import PageKind, Pages, Plan, Settings
from inferloom.errors import BackendError
from inferloom_backend_kit import Q8_0_BLOCK
from inferloom_torch._device import running

_ELEMENT_TYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "q8_0": torch.int8,
    "q4_0": torch.int8,
}


class Plane:
    """One part of every page. Growing replaces its tensor."""

    def __init__(self, tensor: Tensor):
        self.tensor = tensor

    def resize(self, count: int) -> None:
        if count != len(self.tensor):
            resized = self.tensor.new_empty(count, *self.tensor.shape[1:])
            resized[: len(self.tensor)] = self.tensor[:count]
            self.tensor = resized

    def bytes_of(self, page: int) -> Tensor:
        return self.tensor[page].flatten().view(torch.uint8)


class _Pages(Pages):
    def __init__(self, kind: PageKind, device: torch.device, threads: int | None):
        self.planes: list[Plane] = []
        self._kind = kind
        self._device = device
        self._running = partial(running, device, threads)
        self._capacity = 0

    def add_plane(self, shape: tuple[int, ...], dtype: torch.dtype) -> Plane:
        self.planes.append(Plane(torch.empty(0, *shape, dtype=dtype, device=self._device)))
        return self.planes[-1]

    def reserve(self, count: int) -> None:
        if count <= self._capacity:
            return
        # Growing copies everything, so it takes some pages to spare if there is room for them.
        ample = self._capacity + self._capacity // 8
        if ample > count:
            with contextlib.suppress(BackendError):
                self._grow(ample)
                return
        self._grow(count)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        with self._running("copying pages"):
            for source, destination in pairs:
                for plane in self.planes:
                    plane.tensor[destination] = plane.tensor[source]

    def read(self, page: int) -> Bytes:
        if not self.planes:
            return np.zeros(0, np.uint8)
        with self._running("saving a page"):
            return torch.cat([plane.bytes_of(page) for plane in self.planes]).cpu().numpy()

    def write(self, page: int, content: Bytes) -> None:
        with self._running("restoring a page"):
            parts = [plane.bytes_of(page) for plane in self.planes]
            if content.nbytes != (size := sum(map(len, parts))):
                raise BackendError(f"A page has {size:,} bytes, not {content.nbytes:,}.")
            rest = torch.tensor(content, device=self._device)
            for part in parts:
                part[:], rest = rest[: len(part)], rest[len(part) :]

    def _grow(self, count: int) -> None:
        """A plane at a time, so that the old and the new cache need not both fit."""
        try:
            self._resize(count)
        except BackendError:
            # The steps need the memory that some planes took in vain.
            with contextlib.suppress(BackendError):
                self._resize(self._capacity)
            raise
        self._capacity = count

    def _resize(self, count: int) -> None:
        with self._running(f"growing the cache's {self._kind} pages"):
            for plane in self.planes:
                plane.resize(count)


class CacheRows:
    """One slot's keys, or its values. Page `p` is the rows from `p * page_size` on."""

    def __init__(self, pages: _Pages, page_size: int, width: int, cache_type: str):
        self._quantize = {"q8_0": _to_bytes, "q4_0": _to_nibbles}.get(cache_type)
        self._has_nibbles = cache_type == "q4_0"
        elements = width // 2 if self._has_nibbles else width
        self._planes = [pages.add_plane((page_size, elements), _ELEMENT_TYPES[cache_type])]
        if self._quantize:
            self._planes.append(pages.add_plane((page_size, width // Q8_0_BLOCK), torch.float16))

    def write(self, indices: Tensor, rows: Tensor) -> None:
        parts = self._quantize(rows) if self._quantize else (rows,)
        for plane, part in zip(self._planes, parts, strict=True):
            plane.tensor.flatten(0, 1)[indices] = part.to(plane.tensor.dtype)

    def read(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        parts = [plane.tensor.flatten(0, 1).index_select(0, indices) for plane in self._planes]
        if self._has_nibbles:
            parts[0] = torch.stack([parts[0] << 4 >> 4, parts[0] >> 4], dim=2).flatten(1)
        rows = parts[0].to(dtype)
        if self._quantize:
            torch.unflatten(rows, 1, (-1, Q8_0_BLOCK)).mul_(parts[1][..., None])
        return rows


class Cache:
    def __init__(self, plan: Plan, settings: Settings, page_size: int, device: torch.device):
        self.pages: dict[PageKind, _Pages] = {
            kind: _Pages(kind, device, settings.threads) for kind in get_args(PageKind)
        }
        self.kinds = [slot.kind for slot in plan.slots]
        self.slots = [
            [
                CacheRows(self.pages[slot.kind], page_size, slot.kv_heads * size, cache_type)
                for size, cache_type in (
                    (slot.head_size, settings.key_type),
                    (slot.value_size, settings.value_type),
                )
                if size
            ]
            for slot in plan.slots
        ]
        self.states = [self.pages["state"].add_plane((n,), torch.float32) for n in plan.states]

    def clear(self) -> None:
        for pages in self.pages.values():
            pages.planes.clear()
        self.slots.clear()
        self.states.clear()


def _to_bytes(rows: Tensor) -> tuple[Tensor, Tensor]:
    blocks = torch.unflatten(rows, 1, (-1, Q8_0_BLOCK))
    scales = blocks.abs().amax(dim=2) / 127
    divisors = scales.clamp(min=torch.finfo(rows.dtype).tiny)
    return (blocks / divisors[..., None]).round_().flatten(1), scales


def _to_nibbles(rows: Tensor) -> tuple[Tensor, Tensor]:
    """As in llama.cpp's Q4_0, the value of the largest size becomes -8."""
    blocks = torch.unflatten(rows, 1, (-1, Q8_0_BLOCK))
    largest = blocks.abs().amax(dim=2)
    scales = torch.where(blocks.amax(dim=2) == largest, -largest, largest) / 8
    divisors = torch.where(largest > 0, scales, 1)
    codes = (blocks / divisors[..., None]).round_().clamp_(max=7).flatten(1).to(torch.int8)
    return codes[:, ::2] & 15 | codes[:, 1::2] << 4, scales
