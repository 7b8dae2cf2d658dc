"""The memory for a routine's values. It is planned per row, so the plan fits any step."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from inferloom_backend_kit import Lifetime, assign_offsets
from inferloom_cuda._device import NULL, Address, Device, round_up

FLOAT_BYTES = 4
ALIGNED_FLOATS = 4
"""Rows start on 16 bytes, for the kernels' vector loads."""

_CACHE_LINE = 128
_SMALL_AREA = 8 << 20


@attrs.define(eq=False)
class Buffer:
    """`row_bytes` for each row of a step or, if `selected`, for each of its output rows."""

    row_bytes: int
    selected: bool
    offset_per_row: int = attrs.field(init=False, default=0)


@attrs.frozen
class View:
    """Some columns of a buffer of floats."""

    buffer: Buffer
    width: int
    first_column: int = 0

    @classmethod
    def new(cls, width: int, selected: bool) -> "View":
        return cls(Buffer(FLOAT_BYTES * round_up(width, ALIGNED_FLOATS), selected), width)

    @property
    def stride(self) -> int:
        return self.buffer.row_bytes // FLOAT_BYTES

    def columns(self, start: int, width: int) -> "View":
        return View(self.buffer, width, self.first_column + start)


def place_buffers(uses: Sequence[Sequence[Buffer]]) -> dict[bool, int]:
    """Give offsets to the buffers that each instruction uses, reusing those of dead ones.

    Returns the bytes needed for each row, by `selected`.
    """
    lifetimes: dict[Buffer, Lifetime] = {}
    for moment, buffers in enumerate(uses):
        for buffer in buffers:
            first = lifetimes[buffer].first if buffer in lifetimes else moment
            size = round_up(buffer.row_bytes, _CACHE_LINE)
            lifetimes[buffer] = Lifetime(size=size, first=first, last=moment)
    totals = {False: 0, True: 0}
    for selected in totals:
        own = {buffer: life for buffer, life in lifetimes.items() if buffer.selected == selected}
        for buffer, offset in assign_offsets(own).items():
            buffer.offset_per_row = offset
            totals[selected] = max(totals[selected], offset + own[buffer].size)
    return totals


class Workspace:
    """Named areas that grow as steps need them. Growing moves an area and loses its contents."""

    def __init__(self, device: Device):
        self.moves = 0
        self._device = device
        self._areas: dict[str, tuple[Address, int]] = {}

    def lacks(self, sizes: Mapping[str, int]) -> int:
        """The bytes that it would take beyond what it has, for areas of these sizes."""
        capacities = {purpose: capacity for purpose, (_, capacity) in self._areas.items()}
        return sum(
            _with_margin(size) - capacities.get(purpose, 0)
            for purpose, size in sizes.items()
            if size > capacities.get(purpose, 0)
        )

    def area(self, purpose: str, size: int, *, zeroed: bool = False) -> Address:
        address, capacity = self._areas.get(purpose, (NULL, 0))
        if size > capacity:
            self.moves += 1
            if self._areas.pop(purpose, None):
                self._device.free(address)
            address, capacity = self._device.allocate_up_to(_with_margin(size), size, purpose)
            self._areas[purpose] = address, capacity
            if zeroed:
                self._device.upload(address, np.zeros(capacity, np.uint8))
        return address


class PlannedWorkspace(Workspace):
    """Notes what is asked of it, and takes no memory."""

    def __init__(self, device: Device):
        super().__init__(device)
        self.sizes: dict[str, int] = {}

    def area(self, purpose: str, size: int, *, zeroed: bool = False) -> Address:
        self.sizes[purpose] = max(size, self.sizes.get(purpose, 0))
        return NULL


def _with_margin(size: int) -> int:
    """A move costs every graph, so a small area doubles and a large one grows by a quarter."""
    return size + max(size // 4, min(size, _SMALL_AREA))
