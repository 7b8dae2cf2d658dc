"""A model's groups of memory, taken and given back together: a sequence holds all or none."""

from collections.abc import Iterable, Mapping

from inferloom._engine.groups import Group, PageCopy
from inferloom._engine.sequence import Sequence
from inferloom.errors import BackendError


class Memory:
    """`groups` are named by the routine that writes them."""

    def __init__(self, groups: Mapping[str, Group]):
        self._groups = groups
        self.pools = list(dict.fromkeys(group.pool for group in groups.values()))
        self.page_size = self.pools[0].page_size
        self.can_rewind = all(group.can_rewind for group in groups.values())
        self._copies: list[PageCopy] = []

    def admit(
        self, sequence: Sequence, spare: int, sibling: Sequence | None, shared: int
    ) -> int | None:
        """Take pages for all of a sequence's tokens, if that leaves `spare` in every pool.

        It starts from the first `shared` positions of a `sibling`, or else from the prefix cache.
        Returns the position from which it has to be computed, or None if there is no room.
        """
        if sibling is None:
            start = self.resume_point(sequence)
            for group in self._groups.values():
                group.open(sequence, start)
        else:
            start = shared
            self.fork(sibling, sequence)
            self.rewind(sequence, start)
        if self._grow(sequence, start, len(sequence.tokens), spare):
            return start
        for group in self._groups.values():
            group.release(sequence)
        return None

    def extend(self, sequence: Sequence, count: int) -> bool:
        """Make the next `count` positions writable, or change nothing if pages are short."""
        return self._grow(sequence, sequence.computed, sequence.computed + count, spare=0)

    def shortage(self) -> BackendError:
        """The error for a sequence that is refused even though no other holds a page."""
        return BackendError(" ".join(pool.failure for pool in self.pools if pool.failure))

    def take_copies(self) -> list[PageCopy]:
        copies, self._copies = self._copies, []
        return copies

    def page_tables(self, sequences: Iterable[Sequence]) -> dict[str, list[list[int]]]:
        listed = list(sequences)
        return {name: [g.tables[each] for each in listed] for name, g in self._groups.items()}

    def fork(self, parent: Sequence, child: Sequence) -> None:
        for group in self._groups.values():
            group.fork(parent, child)

    def rewind(self, sequence: Sequence, position: int) -> None:
        for group in self._groups.values():
            group.rewind(sequence, position)

    def publish(self, sequence: Sequence) -> None:
        if sequence.task.work.reuse_prefix:
            for group in self._groups.values():
                group.publish(sequence)

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        for group in self._groups.values():
            group.release(sequence)

    def resume_point(self, sequence: Sequence) -> int:
        """The furthest position from which every group can resume."""
        # The cache holds no outputs, so a position whose row is wanted always has to run.
        position = sequence.wanted_from if sequence.task.work.reuse_prefix else 0
        while True:
            agreed = min(group.resume_point(sequence, position) for group in self._groups.values())
            if agreed == position:
                return position
            position = agreed

    def _grow(self, sequence: Sequence, start: int, stop: int, spare: int) -> bool:
        needed = dict.fromkeys(self.pools, 0)
        for group in self._groups.values():
            needed[group.pool] += group.pages_needed(sequence, start, stop)
        if not all(pool.make_available(count, spare) for pool, count in needed.items()):
            return False
        if any(needed.values()):
            for group in self._groups.values():
                self._copies += group.grow(sequence, start, stop)
        return True
