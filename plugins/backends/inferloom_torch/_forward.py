"""A batch on the device, with the tables that its layers share."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inferloom import ops
from inferloom.arrays import Ints
from inferloom.backend import Aborted, Batch, PageKind
from inferloom_torch._attention import Tile, make_tiles


class SortedPairs(NamedTuple):
    """The pairs of a row and one of its experts, numbered as the ids are when flattened."""

    order: Tensor
    experts: list[int]
    """Only those that were chosen."""
    counts: list[int]


class Cohort(NamedTuple):
    """The sequences that have one count of rows in a step."""

    sequences: Tensor
    rows: Tensor
    """`[sequences, count]`."""
    is_new: Tensor
    """Whether each starts at position 0."""


class ForwardPass:
    def __init__(self, batch: Batch, page_size: int, device: torch.device):
        self._batch = batch
        self._page_size = page_size
        self._device = device
        self._tiles: dict[tuple[object, ...], list[Tile]] = {}
        self._cache_rows: dict[PageKind, Tensor] = {}
        self._cos_sin: dict[tuple[bytes, float], tuple[Tensor, Tensor]] = {}
        self._latest_ids: tuple[Tensor, SortedPairs] | None = None

    def check_abort(self) -> None:
        if self._batch.abort[0]:
            raise Aborted

    def column(self, name: str) -> Tensor:
        return torch.tensor(getattr(self._batch, name), dtype=torch.int64, device=self._device)

    @cached_property
    def state_pages(self) -> Tensor:
        return self.column("state_pages")

    @cached_property
    def cohorts(self) -> list[Cohort]:
        counts, cohorts = np.diff(self._batch.starts), []
        for count in np.unique(counts):
            sequences = np.flatnonzero(counts == count)
            rows = self._batch.starts[sequences, None] + np.arange(count, dtype=np.int64)
            arrays = sequences, rows, self._batch.positions[rows[:, 0]] == 0
            cohorts.append(Cohort(*(torch.tensor(x, device=self._device) for x in arrays)))
        return cohorts

    def cache_rows(self, kind: PageKind) -> Tensor:
        """Where each row's keys and values are stored in a slot of this kind."""
        if kind not in self._cache_rows:
            batch = self._batch
            sequences = np.repeat(np.arange(len(batch.starts) - 1), np.diff(batch.starts))
            pages, offsets = np.divmod(batch.positions.astype(np.int64), self._page_size)
            rows = self._tables(kind)[sequences, pages] * self._page_size + offsets
            self._cache_rows[kind] = torch.tensor(rows, device=self._device)
        return self._cache_rows[kind]

    def tiles(self, op: ops.Attention, kind: PageKind | None) -> list[Tile]:
        """`kind` is that of the op's slot, or None if the keys are the step's own rows."""
        key = (op.kind, op.window, op.heads, op.head_size, kind)
        if key not in self._tiles:
            tables = None if kind is None else self._tables(kind)
            if op.kind == "cross":
                tables = self._batch.source_tables
            self._tiles[key] = make_tiles(op, self._batch, tables, self._page_size, self._device)
        return self._tiles[key]

    def sorted_by_expert(self, ids: Tensor) -> SortedPairs:
        """This waits for the device, so the products of one layer share the result."""
        if self._latest_ids is None or self._latest_ids[0] is not ids:
            pairs = ids.cpu().numpy().astype(np.int64).ravel()
            experts, counts = np.unique(pairs, return_counts=True)
            order = torch.tensor(np.argsort(pairs, kind="stable"), device=self._device)
            self._latest_ids = ids, SortedPairs(order, experts.tolist(), counts.tolist())
        return self._latest_ids[1]

    def cos_sin(self, op: ops.Rope) -> tuple[Tensor, Tensor]:
        """Rope's table, `[rows, 1, pairs]`, computed on the host, where trigonometry is exact."""
        key = (op.frequencies.tobytes(), op.magnitude)
        if key not in self._cos_sin:
            angles = self._batch.positions.astype(np.float32)[:, None, None] * op.frequencies
            both = np.stack([np.cos(angles), np.sin(angles)]) * np.float32(op.magnitude)
            cos, sin = torch.tensor(both, device=self._device)
            self._cos_sin[key] = cos, sin
        return self._cos_sin[key]

    def _tables(self, kind: PageKind) -> Ints:
        return self._batch.window_tables if kind == "window" else self._batch.page_tables
