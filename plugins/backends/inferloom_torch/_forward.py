"""A batch on the device, with the tables that its layers share."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inferloom import ops
from inferloom.backend import Aborted, Batch
from inferloom_torch._attention import Tile, make_tiles


class SortedPairs(NamedTuple):
    """The pairs of a row and one of its experts, numbered as the ids are when flattened."""

    order: Tensor
    experts: list[int]
    """Only those that were chosen."""
    counts: list[int]


class ForwardPass:
    def __init__(self, batch: Batch, page_size: int, device: torch.device):
        self._batch = batch
        self._page_size = page_size
        self._device = device
        self._tiles: dict[tuple[object, ...], list[Tile]] = {}
        self._cos_sin: dict[tuple[bytes, float], tuple[Tensor, Tensor]] = {}
        self._latest_ids: tuple[Tensor, SortedPairs] | None = None

    def check_abort(self) -> None:
        if self._batch.abort[0]:
            raise Aborted

    def column(self, name: str) -> Tensor:
        return torch.tensor(getattr(self._batch, name), dtype=torch.int64, device=self._device)

    @cached_property
    def cache_rows(self) -> Tensor:
        """Where each row's keys and values are stored."""
        batch = self._batch
        sequences = np.repeat(np.arange(len(batch.starts) - 1), np.diff(batch.starts))
        pages, offsets = np.divmod(batch.positions.astype(np.int64), self._page_size)
        rows = batch.page_tables[sequences, pages] * self._page_size + offsets
        return torch.tensor(rows, device=self._device)

    def tiles(self, op: ops.Attention, *, cached: bool) -> list[Tile]:
        key = (op.kind, op.window, op.heads, op.head_size, cached)
        if key not in self._tiles:
            page_size = self._page_size if cached else None
            self._tiles[key] = make_tiles(op, self._batch, page_size, self._device)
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
