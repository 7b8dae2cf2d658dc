"""How far the pools may grow, going by the memory that the device has free."""

import math
import time
from collections.abc import Callable

IDLE_SHARE = 1 / 4
"""Of the memory that is free or holds idle pages, the most that idle pages take."""

_HEADROOM_BYTES = 256 << 20  # for a step's buffers, and for the rest of the process
# Between two measurements growth is subtracted, since a page takes memory only once it is written.
_STALE_SECONDS = 1.0


class Budget:
    """`measure` gives the free bytes, or None. `set_aside` of them are for mapped weights."""

    def __init__(self, measure: Callable[[], int | None], set_aside: int = 0):
        self._measure = measure
        self._set_aside = set_aside
        self._reserved = 0
        self._measured: int | None = None
        self._measured_at = -math.inf
        self._reserved_then = 0

    def note_growth(self, size: int) -> None:
        self._reserved += size

    def has_room(self, size: int) -> bool:
        """Whether to grow by that many bytes. A system that overcommits would never refuse."""
        if (free := self._free()) is None:
            return True
        return free - size >= min(_HEADROOM_BYTES, (free + self._reserved) / 4)

    def idle_bytes(self, idle_now: int) -> int:
        """What idle pages may take in all. 0 if the device does not say what it has free."""
        free = self._free()
        return 0 if free is None else int(IDLE_SHARE * max(0, free + idle_now - self._set_aside))

    def _free(self) -> int | None:
        now = time.monotonic()
        if now - self._measured_at > _STALE_SECONDS:
            self._measured = self._measure()
            self._measured_at, self._reserved_then = now, self._reserved
        if self._measured is None:
            return None
        return self._measured - (self._reserved - self._reserved_then)
