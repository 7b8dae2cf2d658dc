"""A model's groups of memory, taken and given back together: a sequence holds all or none."""

import bisect
from collections.abc import Callable, Mapping

from inferloom._engine.disk import DiskCache
from inferloom._engine.groups import Group, IsCached, PageCopy
from inferloom._engine.pages import PagePool
from inferloom._engine.sequence import Sequence
from inferloom._engine.snapshots import Spacing
from inferloom._engine.state import STATE
from inferloom._engine.task import MAX_DECODE_TOKENS
from inferloom._graph.planning import DECODER
from inferloom.errors import BackendError


class Memory:
    """`groups` are named by the routine that writes them, or by their kind of page.

    Without a `spacing`, no snapshots are saved.
    """

    def __init__(self, groups: Mapping[str, Group], spacing: Spacing | None = None):
        self.groups = groups
        self._spacing = spacing
        self.pools = list(dict.fromkeys(group.pool for group in groups.values()))
        self.page_size = self.pools[0].page_size
        self.keeps_every_position = all(group.keeps_every_position for group in groups.values())
        self.has_state = STATE in groups
        self.disk: DiskCache | None = None
        self._copies: list[PageCopy] = []

    def admit(
        self, sequence: Sequence, spare: int, sibling: Sequence | None, shared: int
    ) -> int | None:
        """Make sure of pages for all of a sequence's tokens, if that leaves `spare` in every pool.

        It starts from a `sibling`'s rewind point `shared`, or else from the prefix cache.
        Returns the position from which it has to be computed, or None if there is no room.
        """
        groups = self.groups.values()
        if sibling is None:
            # A copy that has yet to be made may read or write a page that has since been freed.
            if self.disk is not None and not self._copies:
                self._restore(self.disk, sequence, spare)
            start = self.resume_point(sequence)
            for group in groups:
                group.open(sequence, start)
        else:
            start = shared
            self.fork(sibling, sequence)
            self.rewind(sequence, start)
        needed = dict.fromkeys(self.pools, 0)
        for group in groups:
            needed[group.pool] += group.pages_to_start(sequence, start)
        if not self._make_available(needed, spare):
            for group in groups:
                group.release(sequence)
            return None
        for group in groups:
            if group.keeps_every_position:  # the others take their pages step by step
                self._copies += group.grow(sequence, start, len(sequence.tokens))
        return start

    def plan_snapshots(self, sequence: Sequence) -> list[int]:
        """For a sequence that has just been admitted."""
        if self._spacing is None:
            return []
        decoder = self.groups[DECODER]
        shared = decoder.resume_point(sequence, _resume_limit(sequence), PagePool.has)
        return self._spacing.plan(sequence.task.work, sequence.computed, shared)

    def until_state_is_wanted(self, sequence: Sequence, count: int) -> int:
        """How many of the next `count` tokens may share a step, which leaves only one state."""
        start, snapshots = sequence.computed, sequence.snapshots
        stop = start + count
        # After a wrong draft, all that shared its step is computed again.
        if stop > sequence.drafted_from and sequence.wanted_from - start > MAX_DECODE_TOKENS:
            stop = sequence.wanted_from
        following = bisect.bisect_right(snapshots, start)
        return min([stop, *snapshots[following : following + 1]]) - start

    def extend(self, sequence: Sequence, count: int) -> bool:
        """Make the next `count` positions writable, or change nothing if pages are short."""
        start, stop = sequence.computed, sequence.computed + count
        needed: dict[PagePool, int] = {}
        for group in self.groups.values():
            if pages := group.pages_needed(sequence, start, stop):
                needed[group.pool] = needed.get(group.pool, 0) + pages
        if self.has_state or needed:
            if not self._make_available(needed, spare=0):
                return False
            for group in self.groups.values():
                self._copies += group.grow(sequence, start, stop)
        return True

    def extend_kv_cache(self, sequence: Sequence, stop: int) -> bool:
        """Make the decoder's own pages writable up to `stop`, for a prediction head."""
        group, start = self.groups[DECODER], sequence.computed
        if fits := self._make_available({group.pool: group.pages_needed(sequence, start, stop)}, 0):
            self._copies += group.grow(sequence, start, stop)
        return fits

    def shortage(self) -> BackendError:
        """The error for a sequence that is refused even though no other holds a page."""
        return BackendError(" ".join(pool.failure for pool in self.pools if pool.failure))

    def take_copies(self) -> list[PageCopy]:
        copies, self._copies = self._copies, []
        return copies

    def page_tables(self, sequences: list[Sequence]) -> dict[str, list[list[int]]]:
        return {name: [g.tables[each] for each in sequences] for name, g in self.groups.items()}

    def fork(self, parent: Sequence, child: Sequence) -> None:
        for group in self.groups.values():
            group.fork(parent, child)

    def rewind(self, sequence: Sequence, position: int) -> None:
        for group in self.groups.values():
            group.rewind(sequence, position)

    def settle(self, sequence: Sequence) -> None:
        for group in self.groups.values():
            group.settle(sequence)

    def release(self, sequence: Sequence) -> None:
        self.settle(sequence)
        for group in self.groups.values():
            group.release(sequence)

    def resume_point(self, sequence: Sequence, is_cached: IsCached = PagePool.has) -> int:
        """The furthest position from which every group can resume."""
        limit = _resume_limit(sequence)
        return self._agree(limit, lambda group, at: group.resume_point(sequence, at, is_cached))

    def rewind_point(self, sequence: Sequence, limit: int) -> int:
        """The furthest position, up to `limit`, to which every group can go back."""
        if self.keeps_every_position:
            return limit
        return self._agree(limit, lambda group, at: group.rewind_point(sequence, at))

    def _restore(self, disk: DiskCache, sequence: Sequence, spare: int) -> None:
        """An entry that proves to be damaged leaves an earlier position to try."""
        while (start := self.resume_point(sequence, disk.is_cached)) > self.resume_point(sequence):
            if not disk.restore(sequence, start, spare):
                return

    def _agree(self, limit: int, furthest: Callable[[Group, int], int]) -> int:
        while True:
            position = limit
            for group in self.groups.values():
                position = furthest(group, position)
            if position == limit:
                return position
            limit = position

    def _make_available(self, needed: Mapping[PagePool, int], spare: int) -> bool:
        is_alone = len(self.groups[DECODER].tables) <= 1
        return all(pool.make_available(count, spare, is_alone) for pool, count in needed.items())


def _resume_limit(sequence: Sequence) -> int:
    """The cache holds no outputs, so a position whose row is wanted always has to run."""
    return sequence.wanted_from if sequence.task.work.reuse_prefix else 0
