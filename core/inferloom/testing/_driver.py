"""Stands in for the engine: turns named sequences into batches and hands out cache pages."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from inferloom._graph.planning import DECODER, ENCODER
from inferloom.arrays import Floats, Ints
from inferloom.backend import Batch, Plan, Program, Result

Pieces = Mapping[Any, ArrayLike]
"""The next tokens of each sequence in a step."""


class Driver:
    """The cache grows a little at a time, and a sequence's pages are out of order."""

    def __init__(self, program: Program, plan: Plan):
        self.program = program
        self.lengths: Counter[Hashable] = Counter()
        self._has_cache = bool(plan.slots)
        self._pages: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._free_pages: list[int] = []
        self._page_count = 0

    def values(self, routine: str, pieces: Pieces, **fields: Any) -> Floats:
        values = self.step(routine, pieces, **fields).values
        if values is None:
            raise AssertionError("A step that reads out VALUES returned none.")
        return values

    def step(self, routine: str, pieces: Pieces, **fields: Any) -> Result:
        """Run one batch, with every row as an output unless `fields` say otherwise.

        Only the decoder continues sequences; in other routines each piece is a whole one.
        """
        if routine == ENCODER:
            pieces = {_source_of(name): tokens for name, tokens in pieces.items()}
            fields["output_rows"] = []
        tokens = [np.asarray(piece).reshape(-1) for piece in pieces.values()]
        positions = []
        for name, piece in zip(pieces, tokens, strict=True):
            first = self.lengths[name] if routine == DECODER else 0
            positions.append(np.arange(first, first + len(piece)))
            if routine in (DECODER, ENCODER):
                self._extend(name, first + len(piece))

        sources = [_source_of(name) for name in pieces]
        arrays = {
            "tokens": np.concatenate(tokens),
            "positions": np.concatenate(positions),
            "segments": np.concatenate(positions) // 3 % 2,
            "starts": np.cumsum([0, *map(len, tokens)]),
            "page_tables": self._page_tables(list(pieces)),
            "source_tables": self._page_tables(sources),
            "source_lengths": [self.lengths[source] for source in sources],
            "output_rows": np.arange(sum(map(len, tokens))),
        }
        fields = {
            name: value if name == "readout" else np.ascontiguousarray(value, np.int32)
            for name, value in {**arrays, **fields}.items()
        }
        return self.program.run(routine, Batch(**fields))

    def fork(self, *names: Hashable) -> None:
        """Copy the first sequence to the second, that copy to the third and so on, in one call."""
        pairs: list[tuple[int, int]] = []
        for source, copy in itertools.pairwise(names):
            self._extend(copy, self.lengths[source])
            pairs += zip(self._pages[source], self._pages[copy], strict=True)
        self.program.copy_pages(pairs)

    def release(self, name: Hashable) -> None:
        """Give a sequence's pages to whichever needs one next."""
        self._free_pages += self._pages.pop(name)
        del self.lengths[name]

    def _extend(self, name: Hashable, length: int) -> None:
        self.lengths[name] = length
        while self._has_cache and len(self._pages[name]) * self.program.page_size < length:
            if not self._free_pages:
                self._free_pages += range(self._page_count, self._page_count + 3)
                self._page_count += 3
                self.program.reserve_pages(self._page_count)
            self._pages[name].append(self._free_pages.pop())

    def _page_tables(self, names: Sequence[Hashable]) -> Ints:
        width = max(len(self._pages[name]) for name in names)
        tables = np.zeros((len(names), width), np.int32)
        for table, name in zip(tables, names, strict=True):
            table[: len(self._pages[name])] = self._pages[name]
        return tables


def _source_of(name: Hashable) -> Hashable:
    return ("source", name)
