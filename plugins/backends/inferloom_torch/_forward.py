"""A batch on the device, with the tables that its layers share."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from inferloom import ops
from inferloom.backend import Aborted, Batch
from inferloom_torch._attention import Tile, make_tiles


class ForwardPass:
    def __init__(self, batch: Batch, page_size: int, device: torch.device):
        self._batch = batch
        self._page_size = page_size
        self._device = device
        self._tiles: dict[tuple[object, ...], list[Tile]] = {}
        self._cos_sin: dict[tuple[bytes, float], tuple[Tensor, Tensor]] = {}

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

    def cos_sin(self, op: ops.Rope) -> tuple[Tensor, Tensor]:
        """Rope's table, `[rows, 1, pairs]`, computed on the host, where trigonometry is exact."""
        key = (op.frequencies.tobytes(), op.magnitude)
        if key not in self._cos_sin:
            angles = self._batch.positions.astype(np.float32)[:, None, None] * op.frequencies
            both = np.stack([np.cos(angles), np.sin(angles)]) * np.float32(op.magnitude)
            cos, sin = torch.tensor(both, device=self._device)
            self._cos_sin[key] = cos, sin
        return self._cos_sin[key]
