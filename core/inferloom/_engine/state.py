"""Recurrent state: one page that sums up all of a sequence so far, and cannot be rewound."""

from inferloom._engine.groups import Group, PageCopy
from inferloom._engine.pages import Keep, PagePool
from inferloom._engine.sequence import Sequence

STATE = "state"

_MOST_HELD = 3  # the state at the last page boundary, and a step's input and output states


class RecurrentState(Group):
    """A table is the page that the next step reads, and the one that it writes.

    A step overwrites the state unless that is still wanted: by a fork, by the prefix cache, or to
    go back to if a draft proves wrong. So a state is never copied.
    """

    keeps_every_position = False

    def __init__(self, pool: PagePool):
        super().__init__(pool)
        self._states: dict[Sequence, dict[int, int]] = {}  # pages, by the positions summed up

    def held(self, sequence: Sequence) -> list[int]:
        return list(self._states[sequence].values())

    def pages_to_resume(self, position: int) -> range:
        stop = position // self.pool.page_size
        return range(max(0, stop - 1), stop)

    def open(self, sequence: Sequence, position: int) -> None:
        super().open(sequence, position)
        self._states[sequence] = {position: self.tables[sequence][0]} if position else {}
        self.tables[sequence] = [0, 0]

    def pages_to_start(self, sequence: Sequence, start: int) -> int:
        return max(0, _MOST_HELD - len(self._states[sequence]))

    def pages_needed(self, sequence: Sequence, start: int, stop: int) -> int:
        page = self._states[sequence].get(start)
        is_wanted = stop > sequence.drafted_from or self._can_be_resumed(sequence, start)
        is_wanted |= start == sequence.settled
        return int(page is None or is_wanted or not self.pool.is_writable(page))

    def grow(self, sequence: Sequence, start: int, stop: int) -> list[PageCopy]:
        states = self._states[sequence]
        # An overwritten state is forgotten now, since a step that fails leaves it half written.
        is_new = self.pages_needed(sequence, start, stop)
        states[stop] = written = self.pool.allocate() if is_new else states.pop(start)
        self.tables[sequence] = [states.get(start, written), written]
        return []

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self._states[child] = dict(self._states[parent])
        super().fork(parent, child)

    def rewind_point(self, sequence: Sequence, limit: int) -> int:
        return max((at for at in self._states[sequence] if at <= limit), default=0)

    def rewind(self, sequence: Sequence, position: int) -> None:
        states = self._states[sequence]
        self.pool.release([states.pop(at) for at in list(states) if at > position])

    def settle(self, sequence: Sequence) -> None:
        states, computed = self._states[sequence], sequence.computed
        if computed in states and computed in sequence.snapshots:
            self._publish(sequence, computed, sequence.task.work.keep)
        if len(states) > 1:
            wanted = (computed, self._last_boundary(sequence), sequence.settled)
            self.pool.release([states.pop(at) for at in list(states) if at not in wanted])

    def release(self, sequence: Sequence) -> None:
        if position := self._last_boundary(sequence):
            self._publish(sequence, position, sequence.task.work.keep_of_end)
        super().release(sequence)
        del self._states[sequence]

    def _can_be_resumed(self, sequence: Sequence, position: int) -> bool:
        return position % self.pool.page_size == 0 and sequence.task.work.reuse_prefix

    def _last_boundary(self, sequence: Sequence) -> int:
        """The last of its states from which another sequence could resume, or 0."""
        limit, states = min(sequence.computed, sequence.drafted_from), self._states[sequence]
        return max(
            (p for p in states if p <= limit and self._can_be_resumed(sequence, p)), default=0
        )

    def _publish(self, sequence: Sequence, position: int, keep: Keep) -> None:
        size = self.pool.page_size
        key = sequence.page_key(position // size - 1, size)
        self.pool.publish(self._states[sequence][position], key, keep)
