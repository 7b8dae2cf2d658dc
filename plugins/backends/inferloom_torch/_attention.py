"""Attention through Torch's fused kernel, over tiles of sequences that are alike in shape."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from inferloom import ops
from inferloom.arrays import Ints
from inferloom.backend import Batch

# A CPU wants a tile in its cache, and an accelerator wants few launches.
_SCORES_PER_TILE = 1 << 22
_SCORES_PER_ACCELERATOR_TILE = 1 << 27


class _Piece(NamedTuple):
    """Consecutive queries of one sequence, and the positions of the keys that they may see."""

    sequence: int
    rows: range
    keys: range


@attrs.frozen(kw_only=True)
class Tile:
    """Pieces with equally many queries, their keys padded to one length.

    Padding repeats a piece's last key, since a mask would not hide a NaN in a stale page.
    """

    query_rows: Tensor
    key_rows: Tensor
    query_positions: Tensor
    key_positions: Tensor
    padding: Tensor | None


def make_tiles(
    op: ops.Attention, batch: Batch, tables: Ints | None, page_size: int, device: torch.device
) -> list[Tile]:
    """`tables` has the pages of the keys, or is None if they are the step's own rows."""
    alike: defaultdict[tuple[int, int], list[_Piece]] = defaultdict(list)
    budget = _SCORES_PER_TILE if device.type == "cpu" else _SCORES_PER_ACCELERATOR_TILE
    for piece in _pieces(op, batch, budget):
        alike[len(piece.rows), len(piece.keys).bit_length()].append(piece)

    def key_rows(sequences: Ints, positions: Ints) -> Ints:
        if tables is None:
            return batch.starts[sequences] + positions
        return tables[sequences, positions // page_size] * page_size + positions % page_size

    tiles = []
    for (query_count, key_bits), pieces in alike.items():
        # Gathering a key costs as much memory as its scores with `head_size` queries.
        cost = op.heads * max(query_count, op.head_size) << key_bits
        count = max(1, budget // cost)
        for start in range(0, len(pieces), count):
            tiles.append(_tile(pieces[start : start + count], batch, key_rows, device))
    return tiles


def _pieces(op: ops.Attention, batch: Batch, budget: int) -> Iterator[_Piece]:
    for sequence, (start, stop) in enumerate(itertools.pairwise(batch.starts.tolist())):
        position_of_row_0 = int(batch.positions[start]) - start
        is_cross = op.kind == "cross"
        length = int(batch.source_lengths[sequence]) if is_cross else position_of_row_0 + stop
        at_once = max(op.head_size, budget // (op.heads * length))
        for row in range(start, stop, at_once):
            rows = range(row, min(row + at_once, stop))
            first, last = position_of_row_0 + rows[0], position_of_row_0 + rows[-1]
            window = op.window or last + length
            end = last + 1 if op.kind == "causal" else min(length, last + window)
            yield _Piece(sequence, rows, range(max(0, first - window + 1), end))


def _tile(
    pieces: list[_Piece], batch: Batch, key_rows: Callable[[Ints, Ints], Ints], device: torch.device
) -> Tile:
    described = np.array([(p.sequence, p.rows.start, p.keys.start, p.keys.stop) for p in pieces])
    sequences, first_rows, first_keys, key_stops = described.T[..., None]
    rows = first_rows + np.arange(len(pieces[0].rows))
    positions = first_keys + np.arange((key_stops - first_keys).max())
    padding = positions >= key_stops
    positions = np.minimum(positions, key_stops - 1)
    return Tile(
        query_rows=torch.tensor(rows.ravel(), device=device),
        key_rows=torch.tensor(key_rows(sequences, positions).ravel(), device=device),
        query_positions=torch.tensor(batch.positions[rows], device=device).long(),
        key_positions=torch.tensor(positions, device=device),
        padding=torch.tensor(padding, device=device) if padding.any() else None,
    )


class DeviceAttention:
    """One attention op, with its tables on the device."""

    def __init__(self, op: ops.Attention, device: torch.device, *, in_halves: bool):
        self._op = op
        self._is_fused = not op.soft_cap and op.sinks is None  # Torch's kernels have neither
        self.dtype = torch.float16 if in_halves and self._is_fused else torch.float32
        """That of the keys and values which it takes."""
        self._slopes, self._relative_bias, self._sinks = (
            None if table is None else torch.tensor(table, device=device)
            for table in (op.alibi_slopes, op.relative_bias, op.sinks)
        )

    def attend(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor | None = None) -> Tensor:
        """The inputs and the result are the tile's rows, packed."""
        op = self._op
        count, query_count = tile.query_positions.shape
        # Heads that share keys become more queries of one head, which every fused kernel can take.
        q = q.reshape(count, query_count, op.heads, op.head_size).transpose(1, 2)
        q = q.reshape(count, op.kv_heads, -1, op.head_size)
        k = k.reshape(count, -1, op.kv_heads, op.head_size).transpose(1, 2)
        if v is None:  # latent attention
            v = k[..., : op.value_head_size]
        else:
            v = v.reshape(count, -1, op.kv_heads, op.value_head_size).transpose(1, 2)
        bias = self._bias(tile)
        if bias is not None and op.heads > op.kv_heads:
            bias = bias.expand(count, op.heads, query_count, -1).reshape(*q.shape[:3], -1)

        if self._is_fused:
            # A GPU's kernels need aligned queries, which a slice of columns may not be.
            q, bias = q.to(self.dtype).contiguous(), None if bias is None else bias.to(self.dtype)
            output = functional.scaled_dot_product_attention(q, k, v, bias, scale=op.score_scale)
        else:
            output = self._weights(q, k, bias) @ v
        output = output.reshape(count, op.heads, query_count, -1).transpose(1, 2)
        return output.reshape(count * query_count, -1).float()

    def _weights(self, q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
        """The softmax of the scores, as `[pieces, kv_heads, queries, keys]`."""
        op, scores = self._op, q @ k.mT
        if op.soft_cap:
            scores.mul_(op.score_scale / op.soft_cap).tanh_().mul_(op.soft_cap)
        else:
            scores.mul_(op.score_scale)
        if bias is not None:
            scores.add_(bias)
        if self._sinks is None:
            return scores.softmax(dim=-1)
        by_head = scores.view(len(scores), op.heads, -1, scores.shape[-1])
        sinks = self._sinks[:, None, None].expand(*by_head.shape[:3], 1)
        weights = torch.cat([by_head, sinks], dim=-1).softmax(dim=-1)
        return weights[..., :-1].reshape(scores.shape)

    def _bias(self, tile: Tile) -> Tensor | None:
        """What to add to scores `[pieces, heads, queries, keys]`; the middle sizes may be 1."""
        op = self._op
        hidden = [] if tile.padding is None else [tile.padding[:, None, None]]
        terms = []
        # A single query was given only keys that it may see.
        may_hide = tile.query_positions.shape[1] > 1 and (op.kind == "causal" or op.window)
        if may_hide or self._slopes is not None or self._relative_bias is not None:
            distances = tile.key_positions[:, None, None] - tile.query_positions[:, None, :, None]
            if may_hide and op.kind == "causal":
                hidden.append(distances > 0)
            if may_hide and op.window:
                hidden.append(distances.abs() >= op.window)
            if self._slopes is not None:
                terms.append(-self._slopes[:, None, None] * distances.abs())
            if self._relative_bias is not None:
                radius = self._relative_bias.shape[1] // 2
                columns = distances[:, 0].clamp(-radius, radius) + radius
                terms.append(self._relative_bias[:, columns].transpose(0, 1))
        terms += [torch.zeros_like(m, dtype=torch.float32).masked_fill_(m, -np.inf) for m in hidden]
        return sum(terms[1:], terms[0]).contiguous() if terms else None
