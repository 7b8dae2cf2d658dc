"""The KV cache, and recurrent state."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from inferloom.arrays import Bytes, Floats, Ints
from inferloom.backend import Batch, PageKind, Pages, Plan, Settings
from inferloom.errors import BackendError
from inferloom_backend_kit import Q8_0_BLOCK

_ELEMENTS: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "q8_0": np.dtype([("scale", np.float16), ("codes", np.int8, Q8_0_BLOCK)]),
    "q4_0": np.dtype([("scale", np.float16), ("codes", np.int8, Q8_0_BLOCK // 2)]),
}


class _Pages(Pages):
    """Arrays whose first index is the page: one for each slot's keys, its values, or a state."""

    def __init__(self) -> None:
        self.arrays: dict[tuple[str, int], NDArray[Any]] = {}

    def reserve(self, count: int) -> None:
        try:
            for name, old in self.arrays.items():
                if count > len(old):
                    grown = np.zeros((max(count, 2 * len(old)), *old.shape[1:]), old.dtype)
                    grown[: len(old)] = old
                    self.arrays[name] = grown
        except MemoryError:
            raise BackendError(
                f"There is no memory for a cache of {count:,} pages. Lower cache_tokens."
            ) from None

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        for array in self.arrays.values():
            for source, destination in pairs:
                array[destination] = array[source]

    def read(self, page: int) -> Bytes:
        return np.concatenate([np.zeros(0, np.uint8), *self._parts(page)])

    def write(self, page: int, content: Bytes) -> None:
        for part in self._parts(page):
            part[:], content = content[: len(part)], content[len(part) :]

    def _parts(self, page: int) -> list[Bytes]:
        return [array[page].reshape(-1).view(np.uint8) for array in self.arrays.values()]


class Cache:
    def __init__(self, plan: Plan, settings: Settings, page_size: int):
        self.pages: dict[PageKind, _Pages] = {kind: _Pages() for kind in get_args(PageKind)}
        self._slots = plan.slots
        self._page_size = page_size
        for number, slot in enumerate(plan.slots):
            for part, size, cache_type in (
                ("keys", slot.head_size, settings.key_type),
                ("values", slot.value_size, settings.value_type),
            ):
                elements = (
                    slot.kv_heads * size // (Q8_0_BLOCK if _ELEMENTS[cache_type].names else 1)
                )
                empty = np.zeros((0, page_size, elements), _ELEMENTS[cache_type])
                self.pages[slot.kind].arrays[part, number] = empty
        for number, size in enumerate(plan.states):
            self.pages["state"].arrays["state", number] = np.zeros((0, size), np.float32)

    def states(self, number: int) -> Floats:
        """One op's state in every page."""
        return self.pages["state"].arrays["state", number]

    def tables(self, slot: int, batch: Batch) -> Ints:
        return batch.window_tables if self._slots[slot].kind == "window" else batch.page_tables

    def store(self, slot: int, inputs: Sequence[Floats], batch: Batch) -> None:
        sequences = np.repeat(np.arange(len(batch.starts) - 1), np.diff(batch.starts))
        page_indices, offsets = np.divmod(batch.positions, self._page_size)
        pages = self.tables(slot, batch)[sequences, page_indices]
        for array, rows in zip(self._arrays(slot), inputs, strict=True):
            _write(array, pages, offsets, rows)

    def load(self, slot: int, page_table: Ints, length: int) -> list[Floats]:
        """Return the keys, and the values if it has any, of the first `length` positions."""
        pages = page_table[: -(-length // self._page_size)]
        return [_read(array, pages, length) for array in self._arrays(slot)]

    def clear(self) -> None:
        for pages in self.pages.values():
            pages.arrays.clear()

    def _arrays(self, slot: int) -> list[NDArray[Any]]:
        parts = ("keys", "values") if self._slots[slot].value_size else ("keys",)
        return [self.pages[self._slots[slot].kind].arrays[part, slot] for part in parts]


def _write(array: NDArray[Any], pages: Ints, offsets: Ints, rows: Floats) -> None:
    if not array.dtype.names:
        array[pages, offsets] = rows
        return
    blocks = rows.reshape(len(rows), -1, Q8_0_BLOCK)
    largest = np.abs(blocks).max(axis=2)
    has_nibbles = array.dtype == _ELEMENTS["q4_0"]
    # As in llama.cpp's Q4_0, the value of the largest size becomes -8.
    is_positive = blocks.max(axis=2) == largest
    scales = np.where(is_positive, -largest, largest) / 8 if has_nibbles else largest / 127
    rounded = np.rint(blocks / np.where(largest > 0, scales, 1)[..., None])
    if has_nibbles:
        codes = np.minimum(rounded, 7).astype(np.int8)
        rounded = codes[..., ::2] & 15 | codes[..., 1::2] << 4
    array["scale"][pages, offsets] = scales
    array["codes"][pages, offsets] = rounded


def _read(array: NDArray[Any], pages: Ints, length: int) -> Floats:
    stored = array[pages].reshape(-1, array.shape[2])[:length]
    if array.dtype.names:
        codes = stored["codes"]
        if array.dtype == _ELEMENTS["q4_0"]:
            codes = np.stack([codes << 4 >> 4, codes >> 4], axis=-1).reshape(length, -1, Q8_0_BLOCK)
        stored = codes * stored["scale"][..., None].astype(np.float32)
    return np.asarray(stored.reshape(length, -1), np.float32)
