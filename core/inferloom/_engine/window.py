"""The KV cache of layers that see only a window, whose pages are freed behind it."""

import bisect

from inferloom._engine.groups import FullAttention, Group, IsCached
from inferloom._engine.pages import Keep, PagePool
from inferloom._engine.sequence import Sequence

WINDOW = "window"


class SlidingWindow(FullAttention):
    """A table has an entry for every page, which is 0 for those that were freed.

    A snapshot is the pages of one window. Other freed pages can be found until they are reused.
    """

    keeps_every_position = False

    def __init__(self, pool: PagePool, *, window: int, step_tokens: int):
        super().__init__(pool)
        self._window = window
        self._most_held = pool.pages_for(window) + pool.pages_for(step_tokens) + 1
        self._freed: dict[Sequence, int] = {}

    def held(self, sequence: Sequence) -> list[int]:
        return self.tables[sequence][self._freed[sequence] :]

    def pages_to_resume(self, position: int) -> range:
        return range(self._first_visible(position), position // self.pool.page_size)

    def resume_point(self, sequence: Sequence, limit: int, is_cached: IsCached) -> int:
        return Group.resume_point(self, sequence, limit, is_cached)

    def open(self, sequence: Sequence, position: int) -> None:
        super().open(sequence, position)
        self._freed[sequence] = self._first_visible(position)
        self.tables[sequence][:0] = [0] * self._freed[sequence]

    def pages_to_start(self, sequence: Sequence, start: int) -> int:
        at_once = max(0, self._most_held - len(self.held(sequence)))
        return min(at_once, super().pages_to_start(sequence, start))

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self._freed[child] = self._freed[parent]
        super().fork(parent, child)

    def rewind_point(self, sequence: Sequence, limit: int) -> int:
        return limit if self._first_visible(limit) >= self._freed[sequence] else 0

    def rewind(self, sequence: Sequence, position: int) -> None:
        if position == 0:
            self.tables[sequence], self._freed[sequence] = self.held(sequence), 0
        super().rewind(sequence, position)

    def settle(self, sequence: Sequence) -> None:
        super().settle(sequence)
        # The window of the last page boundary stays, since that is where it could be resumed.
        kept = min(sequence.computed, sequence.settled or sequence.computed)
        boundary = kept - kept % self.pool.page_size
        pages = self.tables[sequence]
        for index in range(self._freed[sequence], self._first_visible(boundary)):
            self.pool.release([pages[index]])  # one by one, so that the oldest is reused first
            pages[index], self._freed[sequence] = 0, index + 1

    def release(self, sequence: Sequence) -> None:
        size = self.pool.page_size
        for index in range(self._freed[sequence], self._published[sequence]):
            key = sequence.page_key(index, size)
            self.pool.publish(self.tables[sequence][index], key, sequence.task.work.keep_of_end)
        super().release(sequence)
        del self._freed[sequence]

    def _publish(self, sequence: Sequence, index: int) -> None:
        size, snapshots = self.pool.page_size, sequence.snapshots
        following = bisect.bisect_right(snapshots, index * size)
        is_saved = any(index in self.pages_to_resume(at) for at in snapshots[following:][:1])
        keep = sequence.task.work.keep if is_saved else Keep.SPARE
        self.pool.publish(self.tables[sequence][index], sequence.page_key(index, size), keep)

    def _first_visible(self, position: int) -> int:
        """The index of the first page that the row at `position` attends to."""
        return max(0, position - self._window + 1) // self.pool.page_size
