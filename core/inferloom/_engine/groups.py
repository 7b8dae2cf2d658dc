"""The kinds of memory that a sequence holds, each with a pool and rules of its own."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple, TypeAlias

from inferloom._engine.pages import PagePool
from inferloom._engine.sequence import Sequence
from inferloom.backend import PageKind, Program

IsCached: TypeAlias = Callable[[PagePool, bytes], bool]
"""Whether the prefix cache has the page of that kind and key."""


class PageCopy(NamedTuple):
    kind: PageKind
    source: int
    destination: int


def copy_pages(program: Program, copies: list[PageCopy]) -> None:
    for kind in dict.fromkeys(copy.kind for copy in copies):
        pairs = [(copy.source, copy.destination) for copy in copies if copy.kind == kind]
        program.pages_of_kind(kind).copy(pairs)


class Group(abc.ABC):
    """Keeps a page table for each sequence. Groups with the same kind of page share a pool."""

    keeps_every_position: ClassVar[bool] = True
    """If not, a sequence can go back only so far, and be resumed only from a snapshot."""

    def __init__(self, pool: PagePool):
        self.pool = pool
        self.tables: dict[Sequence, list[int]] = {}

    def held(self, sequence: Sequence) -> list[int]:
        """The pages of which the sequence is an owner."""
        return self.tables[sequence]

    @abc.abstractmethod
    def pages_to_resume(self, position: int) -> range:
        """The indices of the page keys that the prefix cache must have to resume at `position`."""

    def resume_point(self, sequence: Sequence, limit: int, is_cached: IsCached) -> int:
        """The furthest position, up to `limit`, from which the prefix cache lets it start."""
        size = self.pool.page_size
        stop = index = limit // size
        while index > self.pages_to_resume(stop * size).start:
            index -= 1
            if not is_cached(self.pool, sequence.page_key(index, size)):
                stop = index
        return stop * size

    def open(self, sequence: Sequence, position: int) -> None:
        """Start a table, with the cached pages that resume the sequence at `position`."""
        keys = (sequence.page_key(i, self.pool.page_size) for i in self.pages_to_resume(position))
        self.tables[sequence] = self.pool.reuse(keys, sequence.task.work.keep)

    def pages_to_start(self, sequence: Sequence, start: int) -> int:
        """How many more pages have to be available for it to compute all its tokens."""
        return self.pages_needed(sequence, start, len(sequence.tokens))

    @abc.abstractmethod
    def pages_needed(self, sequence: Sequence, start: int, stop: int) -> int:
        """How many more pages it takes to compute the positions from `start` up to `stop`."""

    def grow(self, sequence: Sequence, start: int, stop: int) -> list[PageCopy]:
        """Take those pages, and return the copies that have to come before the step."""
        count = self.pages_needed(sequence, start, stop)
        self.tables[sequence] += [self.pool.allocate() for _ in range(count)]
        return []

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self.tables[child] = list(self.tables[parent])
        self.pool.share(self.held(child))

    def rewind_point(self, sequence: Sequence, limit: int) -> int:
        """The furthest position, up to `limit`, from which what it holds lets it go on."""
        return limit

    def rewind(self, sequence: Sequence, position: int) -> None:  # noqa: B027 (most need nothing)
        """Forget the positions from a rewind point on."""

    def settle(self, sequence: Sequence) -> None:  # noqa: B027
        """The computed tokens are final: publish their pages, and free those no longer needed."""

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.held(sequence))
        del self.tables[sequence]


class FullAttention(Group):
    """The KV cache of every position. Full pages are shared by prefix, and copied on write."""

    def __init__(self, pool: PagePool):
        super().__init__(pool)
        self._published: dict[Sequence, int] = {}

    def pages_to_resume(self, position: int) -> range:
        return range(position // self.pool.page_size)

    def resume_point(self, sequence: Sequence, limit: int, is_cached: IsCached) -> int:
        """From the start, so that a new prompt costs one lookup."""
        count, size = 0, self.pool.page_size
        while count < limit // size and is_cached(self.pool, sequence.page_key(count, size)):
            count += 1
        return count * size

    def open(self, sequence: Sequence, position: int) -> None:
        super().open(sequence, position)
        self._published[sequence] = position // self.pool.page_size

    def pages_needed(self, sequence: Sequence, start: int, stop: int) -> int:
        pages = self.tables[sequence]
        is_within = stop <= len(pages) * self.pool.page_size
        added = 0 if is_within else self.pool.pages_for(stop) - len(pages)
        return added + self._must_copy(pages, start)

    def grow(self, sequence: Sequence, start: int, stop: int) -> list[PageCopy]:
        pages, copies = self.tables[sequence], []
        if self._must_copy(pages, start):
            index = start // self.pool.page_size
            original, pages[index] = pages[index], self.pool.allocate()
            self.pool.release([original])
            copies.append(PageCopy(self.pool.kind, original, pages[index]))
        return copies + super().grow(sequence, start, stop)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self.tables[child] = self.tables[parent][: self.pool.pages_for(parent.computed)]
        self.pool.share(self.held(child))
        self._published[child] = self._published[parent]

    def rewind(self, sequence: Sequence, position: int) -> None:
        pages, kept = self.tables[sequence], self.pool.pages_for(position)
        self.pool.release(pages[kept:])
        del pages[kept:]
        self._published[sequence] = min(self._published[sequence], position // self.pool.page_size)

    def settle(self, sequence: Sequence) -> None:
        if sequence.task.work.reuse_prefix:
            for index in range(self._published[sequence], sequence.computed // self.pool.page_size):
                self._publish(sequence, index)
                self._published[sequence] = index + 1

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        del self._published[sequence]

    def _publish(self, sequence: Sequence, index: int) -> None:
        key = sequence.page_key(index, self.pool.page_size)
        self.pool.publish(self.tables[sequence][index], key, sequence.task.work.keep)

    def _must_copy(self, pages: list[int], position: int) -> bool:
        index = position // self.pool.page_size
        return index < len(pages) and not self.pool.is_writable(pages[index])


class EncoderOutput(Group):
    """The keys and values for cross attention. They are written once, and forks share them."""

    def pages_to_resume(self, position: int) -> range:
        return range(0)

    def resume_point(self, sequence: Sequence, limit: int, is_cached: IsCached) -> int:
        """The encoder runs again whenever a sequence starts, so any position will do."""
        return limit

    def pages_needed(self, sequence: Sequence, start: int, stop: int) -> int:
        if self.tables[sequence]:
            return 0
        return self.pool.pages_for(len(sequence.task.work.encoder_input))
