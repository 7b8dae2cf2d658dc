"""Stands in for the engine: turns named sequences into batches and hands out cache pages."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from inferloom import ops
from inferloom._graph.planning import DECODER, ENCODER, PREFILL
from inferloom.arrays import Floats, Ints
from inferloom.backend import Batch, PageKind, Pages, Plan, Program, Result

Pieces = Mapping[Any, ArrayLike]
"""The next tokens of each sequence in a step."""


class _Pool:
    """It grows a little at a time, and hands out its pages out of order."""

    def __init__(self, pages: Pages):
        self.pages = pages
        self.tables: defaultdict[Hashable, list[int | None]] = defaultdict(list)
        """None stands for a page that was freed."""
        self._free: list[int] = []
        self._count = 0

    def extend(self, name: Hashable, count: int) -> None:
        while len(self.tables[name]) < count:
            if not self._free:
                self._free += range(self._count, self._count + 3)
                self._count += 3
                self.pages.reserve(self._count)
            self.tables[name].append(self._free.pop())

    def free(self, name: Hashable, count: int | None = None) -> None:
        """Give up a sequence's first `count` pages, or all of them."""
        table = self.tables[name]
        self._free += [page for page in table[:count] if page is not None]
        table[:count] = [] if count is None else [None] * len(table[:count])

    def as_array(self, names: Sequence[Hashable]) -> Ints:
        tables = np.zeros((len(names), max(len(self.tables[name]) for name in names)), np.int32)
        for table, name in zip(tables, names, strict=True):
            table[: len(self.tables[name])] = [page or 0 for page in self.tables[name]]
        return tables


class Driver:
    """Pages behind a window are freed at once, and every other step moves a sequence's state."""

    def __init__(self, program: Program, plan: Plan):
        self.program = program
        self.lengths: Counter[Hashable] = Counter()
        kinds: list[PageKind] = [slot.kind for slot in plan.slots]
        kinds += ["state"] if plan.states else []
        self._pools = {kind: _Pool(program.pages_of_kind(kind)) for kind in dict.fromkeys(kinds)}
        self._window = max(
            (
                node.op.attention.window or 0
                for routine in plan.routines.values()
                for node in routine.nodes
                if isinstance(node.op, ops.CachedAttention)
            ),
            default=0,
        )
        self._steps = 0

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
        if routine in (ENCODER, PREFILL):
            fields["output_rows"] = []
        continues = routine in (DECODER, PREFILL)
        tokens = [np.asarray(piece).reshape(-1) for piece in pieces.values()]
        positions = []
        for name, piece in zip(pieces, tokens, strict=True):
            first = self.lengths[name] if continues else 0
            positions.append(np.arange(first, first + len(piece)))
            if continues and "window" in self._pools:
                behind = max(0, first - self._window + 1) // self.program.page_size
                self._pools["window"].free(name, behind)
            if continues or routine == ENCODER:
                self._extend(name, first + len(piece))

        sources = [_source_of(name) for name in pieces]
        arrays = {
            "tokens": np.concatenate(tokens),
            "positions": np.concatenate(positions),
            "segments": np.concatenate(positions) // 3 % 2,
            "starts": np.cumsum([0, *map(len, tokens)]),
            "page_tables": self._page_tables("full", list(pieces)),
            "window_tables": self._page_tables("window", list(pieces)),
            "state_pages": self._state_pages(list(pieces) if continues else []),
            "source_tables": self._page_tables("full", sources),
            "source_lengths": [self.lengths[source] for source in sources],
            "output_rows": np.arange(sum(map(len, tokens))),
        }
        fields = {
            name: value if name in ("readout", "top_k") else np.ascontiguousarray(value, np.int32)
            for name, value in {**arrays, **fields}.items()
        }
        return self.program.run(routine, Batch(**fields))

    def fork(self, *names: Hashable) -> None:
        """Copy the first sequence to the second, that copy to the third and so on, in one call."""
        for source, copy in itertools.pairwise(names):
            self._extend(copy, self.lengths[source])
        for pool in self._pools.values():
            pairs = [
                (original, page)
                for source, copy in itertools.pairwise(names)
                for original, page in zip(pool.tables[source], pool.tables[copy], strict=True)
                if original is not None and page is not None
            ]
            pool.pages.copy(pairs)

    def restore(self, name: Hashable, source: "Driver") -> None:
        """Take a sequence over from another program, through the bytes of its pages."""
        self._extend(name, source.lengths[name])
        for kind, pool in self._pools.items():
            saved = source._pools[kind]
            for original, page in zip(saved.tables[name], pool.tables[name], strict=True):
                if original is not None and page is not None:
                    pool.pages.write(page, saved.pages.read(original))

    def release(self, name: Hashable) -> None:
        """Give a sequence's pages to whichever needs one next."""
        for pool in self._pools.values():
            pool.free(name)
        del self.lengths[name]

    def _extend(self, name: Hashable, length: int) -> None:
        self.lengths[name] = length
        for kind, pool in self._pools.items():
            pool.extend(name, 2 if kind == "state" else -(-length // self.program.page_size))

    def _page_tables(self, kind: PageKind, names: Sequence[Hashable]) -> Ints:
        if kind not in self._pools:
            return np.zeros((len(names), 0), np.int32)
        return self._pools[kind].as_array(names)

    def _state_pages(self, names: Sequence[Hashable]) -> Ints:
        """A sequence has two pages, of which the first holds its state."""
        if not names or "state" not in self._pools:
            return np.zeros((0, 2), np.int32)
        pool = self._pools["state"]
        pages = pool.as_array(names)
        self._steps += 1
        if self._steps % 2:
            return pages[:, [0, 0]]
        for name in names:
            pool.tables[name].reverse()
        return pages


def _source_of(name: Hashable) -> Hashable:
    return ("source", name)
