"""The KV cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferloom.arrays import Floats, Ints
from inferloom.backend import Batch, Settings, Slot
from inferloom.errors import BackendError
from inferloom_backend_kit import Q8_0_BLOCK

_ELEMENTS: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "q8_0": np.dtype([("scale", np.float16), ("codes", np.int8, Q8_0_BLOCK)]),
}


class _Pages:
    """One slot's keys, or its values: `[pages, positions, elements]`."""

    def __init__(self, slot: Slot, cache_type: str, page_size: int):
        self._quantized = cache_type == "q8_0"
        values_per_element = Q8_0_BLOCK if self._quantized else 1
        elements = slot.kv_heads * slot.head_size // values_per_element
        self.array = np.zeros((0, page_size, elements), _ELEMENTS[cache_type])

    def reserve(self, count: int) -> None:
        old = self.array
        if count > len(old):
            self.array = np.zeros((max(count, 2 * len(old)), *old.shape[1:]), old.dtype)
            self.array[: len(old)] = old

    def write(self, pages: Ints, offsets: Ints, rows: Floats) -> None:
        if self._quantized:
            blocks = rows.reshape(len(rows), -1, Q8_0_BLOCK)
            scales = np.abs(blocks).max(axis=2) / 127
            self.array["scale"][pages, offsets] = scales
            divisors = np.where(scales > 0, scales, 1)[..., None]
            self.array["codes"][pages, offsets] = np.rint(blocks / divisors)
        else:
            self.array[pages, offsets] = rows

    def read(self, pages: Ints, length: int) -> Floats:
        stored = self.array[pages].reshape(-1, self.array.shape[2])[:length]
        if self._quantized:
            stored = stored["codes"] * stored["scale"][..., None].astype(np.float32)
        return np.asarray(stored.reshape(length, -1), np.float32)


class KvCache:
    def __init__(self, slots: Sequence[Slot], settings: Settings, page_size: int):
        self._page_size = page_size
        self._keys = [_Pages(slot, settings.key_type, page_size) for slot in slots]
        self._values = [_Pages(slot, settings.value_type, page_size) for slot in slots]

    def reserve(self, count: int) -> None:
        try:
            for pages in self._keys + self._values:
                pages.reserve(count)
        except MemoryError:
            raise BackendError(
                f"There is no memory for a cache of {count * self._page_size:,} tokens. "
                "Lower cache_tokens."
            ) from None

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        for pages in self._keys + self._values:
            for source, destination in pairs:
                pages.array[destination] = pages.array[source]

    def store(self, slot: int, keys: Floats, values: Floats, batch: Batch) -> None:
        sequences = np.repeat(np.arange(len(batch.starts) - 1), np.diff(batch.starts))
        page_indices, offsets = np.divmod(batch.positions, self._page_size)
        pages = batch.page_tables[sequences, page_indices]
        self._keys[slot].write(pages, offsets, keys)
        self._values[slot].write(pages, offsets, values)

    def load(self, slot: int, page_table: Ints, length: int) -> tuple[Floats, Floats]:
        """Return the keys and values of a sequence's first `length` positions."""
        pages = page_table[: -(-length // self._page_size)]
        return self._keys[slot].read(pages, length), self._values[slot].read(pages, length)

    def clear(self) -> None:
        self._keys.clear()
        self._values.clear()
