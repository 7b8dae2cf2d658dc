"""Sends a step's tokens, page tables and the rest to the device, in one copy."""

import enum
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferloom.backend import Batch, Readout
from inferloom_cuda._buffers import Workspace
from inferloom_cuda._cache import Cache
from inferloom_cuda._device import Address, Device

TABLES = ("full", "window", "source", "state")
"""A sequence's lists of pages, in the order of `Table` in common.cuh."""

_ROW = np.dtype(
    [(name, np.uint64) for name in TABLES]
    + [(name, np.int32) for name in ("token", "position", "segment", "source_length")]
    + [(name, np.int32) for name in ("rows_before", "rows_after")]
)


class BatchArray(enum.Enum):
    """The batch's arrays, as arguments of a kernel."""

    ROWS = enum.auto()
    OUTPUT_ROWS = enum.auto()
    TARGETS = enum.auto()


def upload_inputs(
    device: Device,
    workspace: Workspace,
    cache: Cache,
    batch: Batch,
    others: Mapping[Any, NDArray[Any]],
) -> dict[Hashable, Address]:
    """Where each `BatchArray` and each of `others` lies. Their sizes are multiples of 8 bytes.

    The page tables come last, so that no other address depends on their size.
    """
    rows = np.empty(len(batch.tokens), _ROW)
    is_scored = batch.readout is Readout.LOGPROBS
    arrays: dict[Hashable, NDArray[Any]] = {
        BatchArray.ROWS: rows,
        **others,
        BatchArray.OUTPUT_ROWS: batch.output_rows,
        BatchArray.TARGETS: batch.targets if is_scored else np.zeros_like(batch.output_rows),
    }
    tables = [
        cache.pages["full"].addresses(batch.page_tables),
        cache.pages["window"].addresses(batch.window_tables),
        cache.pages["full"].addresses(batch.source_tables),
        cache.pages["state"].addresses(batch.state_pages),
    ]
    parts = [*arrays.values(), *tables]
    offsets = np.cumsum([0, *(part.nbytes for part in parts)]).tolist()
    first = workspace.area("the inputs of a step", offsets[-1])

    sequences = np.repeat(np.arange(len(batch.starts) - 1), np.diff(batch.starts))
    for field, table, offset in zip(TABLES, tables, offsets[len(arrays) :], strict=False):
        rows[field] = int(first) + offset + sequences * table.shape[1] * table.itemsize
    rows["token"] = batch.tokens
    rows["position"] = batch.positions
    rows["segment"] = batch.segments
    rows["source_length"] = batch.source_lengths[sequences]
    rows["rows_before"] = np.arange(len(rows)) - batch.starts[sequences]
    rows["rows_after"] = batch.starts[sequences + 1] - 1 - np.arange(len(rows))
    device.upload(first, np.concatenate([part.ravel().view(np.uint8) for part in parts]))
    return {name: first + offset for name, offset in zip(arrays, offsets, strict=False)}
