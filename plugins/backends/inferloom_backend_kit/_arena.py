"""Places buffers in one arena, so that those which are never live together share memory."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

import attrs

Key = TypeVar("Key", bound=Hashable)


@attrs.frozen(kw_only=True)
class Lifetime:
    """A buffer of `size` is needed from moment `first` to moment `last`, both included."""

    size: int
    first: int
    last: int


def assign_offsets(lifetimes: Mapping[Key, Lifetime]) -> dict[Key, int]:
    """Give each buffer the lowest offset at which it overlaps no buffer that is still live."""
    offsets: dict[Key, int] = {}
    live: list[tuple[int, int, int]] = []  # start, stop, last moment
    for key, lifetime in sorted(lifetimes.items(), key=lambda item: item[1].first):
        live = sorted(buffer for buffer in live if buffer[2] >= lifetime.first)
        offset = 0
        for start, stop, _ in live:
            if offset + lifetime.size <= start:
                break
            offset = stop
        offsets[key] = offset
        live.append((offset, offset + lifetime.size, lifetime.last))
    return offsets
