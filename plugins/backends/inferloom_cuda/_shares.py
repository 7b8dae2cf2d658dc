"""Shares a step's attention out among blocks, by how many keys each sequence has."""

import attrs
import numpy as np

from inferloom.arrays import Ints
from inferloom.backend import Batch
from inferloom_cuda._cache import PAGE_SIZE
from inferloom_cuda._device import divide_up

_FIELDS = 6  # of `Share` in tensor_attention.cu


@attrs.frozen(kw_only=True)
class Sharing:
    """All that decides a step's shares, so that equal layers use one list of them.

    A share is one block's work: some queries and a range of their keys, as in flash decoding. As a
    kernel's argument, a `Sharing` stands for the list's address.
    """

    kind: str
    window: int
    tokens_per_block: int
    tile_keys: int
    wanted: int
    """How many shares keep the GPU busy."""

    def most_shares(self, rows: int) -> int:
        return rows + self.wanted

    @property
    def most_partials(self) -> int:
        """Only runs longer than one share are split, so rounding up at most doubles the count."""
        return 2 * self.wanted

    def shares(self, batch: Batch) -> Ints:
        """Always `most_shares`, so that one launch fits any step of as many rows."""
        rows, first_keys, key_limits = self._runs_of_queries(batch)
        tiles = -((first_keys - key_limits) // self.tile_keys)
        tiles_per_share = max(1, divide_up(int(tiles.sum()), self.wanted))
        counts = np.maximum(1, -(-tiles // tiles_per_share))
        run, index = _spread(counts)
        keys_per_share = (-(-tiles // counts) * self.tile_keys)[run]
        starts = first_keys[run] + index * keys_per_share
        stops = np.minimum(starts + keys_per_share, key_limits[run])
        partials = np.where(counts > 1, counts, 0)
        first_partials = np.cumsum(partials) - partials
        busy = np.array([rows[run], starts, stops, index, counts[run], first_partials[run]]).T

        shares = np.zeros((self.most_shares(len(batch.tokens)), _FIELDS), np.int32)
        # The longest start first, so that the last to end is a short one.
        shares[: len(busy)] = busy[np.argsort(starts - stops, kind="stable")]
        return shares

    def _runs_of_queries(self, batch: Batch) -> tuple[Ints, Ints, Ints]:
        """The first row of each run of tokens that a block takes, and the keys that it may see."""
        counts = np.diff(batch.starts)
        sequences, index = _spread(-(-counts // self.tokens_per_block))
        rows = batch.starts[sequences] + index * self.tokens_per_block
        last_rows = batch.starts[sequences + 1] - 1
        last_positions = batch.positions[np.minimum(rows + self.tokens_per_block - 1, last_rows)]
        if self.kind == "cross":
            lengths = batch.source_lengths[sequences]
        else:
            lengths = 1 + (last_positions if self.kind == "causal" else batch.positions[last_rows])
        first_keys = np.maximum(0, batch.positions[rows] - self.window + 1)
        key_limits = np.minimum(lengths, last_positions + self.window)
        return rows, first_keys // PAGE_SIZE * PAGE_SIZE, key_limits


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """For each of the parts that are counted, its owner and its number among that owner's."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
