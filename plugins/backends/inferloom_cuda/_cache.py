"""The KV cache. A page contains all slots and never moves, so growing copies nothing."""

from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from inferloom.arrays import Ints
from inferloom.backend import CACHE_TYPES, Settings, Slot
from inferloom_backend_kit import Q8_0_BLOCK
from inferloom_cuda._device import NULL, WARP, Device, divide_up, round_up

PAGE_SIZE = WARP

_BYTES_PER_VALUE = {"f32": 4, "f16": 2, "q8_0": 1 + 2 / Q8_0_BLOCK}
_SMALLEST_ALLOCATION = 2 << 20  # the driver rounds up to this anyway


@attrs.frozen
class SlotLayout:
    """How a slot's entries lie in memory; cache.cuh describes them."""

    slot: Slot
    key_type: str
    value_type: str
    offset_in_page: int = 0

    @property
    def entry_bytes(self) -> int:
        return self.slot.kv_heads * sum(map(self._head_bytes, (self.key_type, self.value_type)))

    @property
    def kernel_arguments(self) -> tuple[int, ...]:
        types = (self.key_type, self.value_type)
        sizes = map(self._head_bytes, types)
        return self.offset_in_page, self.slot.kv_heads, *sizes, *map(CACHE_TYPES.index, types)

    def _head_bytes(self, cache_type: str) -> int:
        return round_up(int(self.slot.head_size * _BYTES_PER_VALUE[cache_type]), 16)


class KvCache:
    def __init__(self, device: Device, slots: Sequence[Slot], settings: Settings):
        self._device = device
        self._pages: NDArray[np.uint64] = np.zeros(0, np.uint64)
        self._page_bytes = 0
        self.layouts: list[SlotLayout] = []
        for slot in slots:
            layout = SlotLayout(slot, settings.key_type, settings.value_type, self._page_bytes)
            self.layouts.append(layout)
            self._page_bytes += PAGE_SIZE * layout.entry_bytes

    def reserve(self, count: int) -> None:
        missing = count - len(self._pages)
        if missing > 0 and self._page_bytes:
            added = max(missing, divide_up(_SMALLEST_ALLOCATION, self._page_bytes))
            purpose = f"growing the cache to {count * PAGE_SIZE:,} tokens"
            first = self._device.allocate(added * self._page_bytes, purpose)
            pages = first + np.arange(added, dtype=np.uint64) * np.uint64(self._page_bytes)
            self._pages = np.concatenate([self._pages, pages])

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        for source, destination in pairs if self._page_bytes else ():
            self._device.copy(self._pages[destination], self._pages[source], self._page_bytes)

    def addresses(self, tables: Ints) -> NDArray[np.uint64]:
        return self._pages[tables] if len(self._pages) else np.full(tables.shape, NULL)
