"""The KV cache and recurrent state. A page never moves, so growing copies nothing."""

import itertools
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from inferloom.arrays import Bytes, Ints
from inferloom.backend import CACHE_TYPES, PageKind, Pages, Plan, Settings, Slot
from inferloom.errors import BackendError
from inferloom_backend_kit import Q8_0_BLOCK
from inferloom_cuda._buffers import FLOAT_BYTES
from inferloom_cuda._device import NULL, WARP, Address, Device, round_up

PAGE_SIZE = WARP

_BYTES_PER_VALUE = {"f32": 4, "f16": 2, "q8_0": 1 + 2 / Q8_0_BLOCK, "q4_0": 0.5 + 2 / Q8_0_BLOCK}
_STATE_ALIGNMENT = 128
_SMALLEST_ALLOCATION = 2 << 20  # the driver rounds up to a multiple of this anyway
_MOST_SPARE_BYTES = 64 << 20


@attrs.frozen
class SlotLayout:
    """How a slot's entries lie in memory; cache.cuh describes them."""

    slot: Slot
    key_type: str
    value_type: str
    offset_in_page: int = 0

    @property
    def entry_bytes(self) -> int:
        return self.slot.kv_heads * sum(self._head_bytes)

    @property
    def kernel_arguments(self) -> tuple[int, ...]:
        types = map(CACHE_TYPES.index, (self.key_type, self.value_type))
        return self.offset_in_page, self.slot.kv_heads, *self._head_bytes, *types

    @property
    def _head_bytes(self) -> list[int]:
        parts = (self.slot.head_size, self.key_type), (self.slot.value_size, self.value_type)
        return [round_up(int(size * _BYTES_PER_VALUE[name]), 16) for size, name in parts]


class _DevicePages(Pages):
    def __init__(self, device: Device, page_bytes: int, purpose: str):
        self._device = device
        self._page_bytes = page_bytes
        self._purpose = purpose
        self._addresses: NDArray[np.uint64] = np.zeros(0, np.uint64)

    def reserve(self, count: int) -> None:
        needed = (count - len(self._addresses)) * self._page_bytes
        if needed <= 0:
            return
        # An allocation stalls the step and is rounded up, so a large pool grows by several pages.
        ample = min(len(self._addresses) * self._page_bytes // 16, _MOST_SPARE_BYTES)
        ample, needed = self._rounded(ample), self._rounded(needed)
        with self._device.active():
            first, size = self._device.allocate_up_to(ample, needed, self._purpose)
        added = first + np.arange(0, size, self._page_bytes, dtype=np.uint64)
        self._addresses = np.concatenate([self._addresses, added])

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        with self._device.active():
            for source, destination in pairs:
                self._device.copy(self._at(destination), self._at(source), self._page_bytes)

    def read(self, page: int) -> Bytes:
        with self._device.active():
            return self._device.download(self._at(page), (self._page_bytes,), np.uint8)

    def write(self, page: int, content: Bytes) -> None:
        if content.nbytes != self._page_bytes:
            raise BackendError(f"A page has {self._page_bytes:,} bytes, not {content.nbytes:,}.")
        with self._device.active():
            self._device.upload(self._at(page), content)

    def addresses(self, tables: Ints) -> NDArray[np.uint64]:
        return self._addresses[tables] if len(self._addresses) else np.full(tables.shape, NULL)

    def _at(self, page: int) -> Address:
        return self._addresses[page] if self._page_bytes else NULL

    def _rounded(self, size: int) -> int:
        """The bytes of as many whole pages as fit what the driver would take for `size`."""
        return round_up(size, _SMALLEST_ALLOCATION) // self._page_bytes * self._page_bytes


class Cache:
    """A page holds all the slots of its kind, or all the states, one after another."""

    def __init__(self, device: Device, plan: Plan, settings: Settings):
        page_bytes: dict[PageKind, int] = {"full": 0, "window": 0}
        self.uncached_type = uncached_type(settings)
        self.layouts: list[SlotLayout] = []
        for slot in plan.slots:
            layout = SlotLayout(slot, settings.key_type, settings.value_type, page_bytes[slot.kind])
            self.layouts.append(layout)
            page_bytes[slot.kind] += PAGE_SIZE * layout.entry_bytes
        sizes = (round_up(size * FLOAT_BYTES, _STATE_ALIGNMENT) for size in plan.states)
        *self.state_offsets, page_bytes["state"] = itertools.accumulate(sizes, initial=0)
        self.pages = {
            kind: _DevicePages(device, size, f"growing the cache's {kind} pages")
            for kind, size in page_bytes.items()
        }


def uncached_type(settings: Settings) -> str:
    """That of the keys and values of attention that has no cache."""
    return "f32" if "f32" in (settings.key_type, settings.value_type) else "f16"
