"""The kinds of memory that a sequence holds, each with a pool and rules of its own."""

import abc
from typing import ClassVar, NamedTuple

from inferloom._engine.pages import PagePool
from inferloom._engine.sequence import Sequence
from inferloom.backend import PageKind


class PageCopy(NamedTuple):
    kind: PageKind
    source: int
    destination: int


class Group(abc.ABC):
    """Keeps a page table for each sequence. Groups whose pages the backend keeps in one array
    share a pool."""

    can_rewind: ClassVar[bool]
    """Whether a sequence can drop its last tokens and go on from there without recomputing."""

    def __init__(self, pool: PagePool):
        self.pool = pool
        self.tables: dict[Sequence, list[int]] = {}

    @abc.abstractmethod
    def resume_point(self, sequence: Sequence, limit: int) -> int:
        """The furthest position, up to `limit`, from which the prefix cache lets it start."""

    def open(self, sequence: Sequence, position: int) -> None:
        """Start a table, with the cached pages that resume the sequence at `position`."""
        self.tables[sequence] = []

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
        self.pool.share(self.tables[child])

    def rewind(self, sequence: Sequence, position: int) -> None:  # noqa: B027 (most need nothing)
        """Forget the positions from `position` on."""

    def publish(self, sequence: Sequence) -> None:  # noqa: B027
        """Offer what has been computed to later prompts."""

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.tables.pop(sequence))


class FullAttention(Group):
    """The KV cache of every position. Full pages are shared by prefix, and copied on write."""

    can_rewind = True

    def __init__(self, pool: PagePool):
        super().__init__(pool)
        self._published: dict[Sequence, int] = {}

    def resume_point(self, sequence: Sequence, limit: int) -> int:
        count, size = 0, self.pool.page_size
        while count < limit // size and self._find(sequence, count) is not None:
            count += 1
        return count * size

    def open(self, sequence: Sequence, position: int) -> None:
        found = (self._find(sequence, index) for index in range(position // self.pool.page_size))
        self.tables[sequence] = pages = [page for page in found if page is not None]
        self.pool.share(pages)
        self._published[sequence] = len(pages)

    def pages_needed(self, sequence: Sequence, start: int, stop: int) -> int:
        pages = self.tables[sequence]
        return max(0, self.pool.pages_for(stop) - len(pages)) + self._must_copy(pages, start)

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
        self.pool.share(self.tables[child])
        self._published[child] = self._published[parent]

    def rewind(self, sequence: Sequence, position: int) -> None:
        pages, kept = self.tables[sequence], self.pool.pages_for(position)
        self.pool.release(pages[kept:])
        del pages[kept:]
        self._published[sequence] = min(self._published[sequence], position // self.pool.page_size)

    def publish(self, sequence: Sequence) -> None:
        size = self.pool.page_size
        for index in range(self._published[sequence], sequence.computed // size):
            self.pool.publish(self.tables[sequence][index], sequence.page_key(index, size))
            self._published[sequence] = index + 1

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        del self._published[sequence]

    def _find(self, sequence: Sequence, index: int) -> int | None:
        return self.pool.find(sequence.page_key(index, self.pool.page_size))

    def _must_copy(self, pages: list[int], position: int) -> bool:
        index = position // self.pool.page_size
        return index < len(pages) and not self.pool.is_writable(pages[index])


class EncoderOutput(Group):
    """The keys and values for cross attention. They are written once, and forks share them."""

    can_rewind = True

    def resume_point(self, sequence: Sequence, limit: int) -> int:
        """The encoder runs again whenever a sequence starts, so any position will do."""
        return limit

    def pages_needed(self, sequence: Sequence, start: int, stop: int) -> int:
        whole = self.pool.pages_for(len(sequence.task.work.encoder_input))
        return whole - len(self.tables[sequence])


class RecurrentState(Group):
    """One page that every step overwrites. Forks share it until they write."""

    can_rewind = False

    def resume_point(self, sequence: Sequence, limit: int) -> int:
        return 0

    def pages_needed(self, sequence: Sequence, start: int, stop: int) -> int:
        pages = self.tables[sequence]
        return not pages or not self.pool.is_writable(pages[0])

    def grow(self, sequence: Sequence, start: int, stop: int) -> list[PageCopy]:
        if not self.pages_needed(sequence, start, stop):
            return []
        shared, page = self.tables[sequence], self.pool.allocate()
        self.pool.release(shared)
        self.tables[sequence] = [page]
        return [PageCopy(self.pool.kind, original, page) for original in shared]
