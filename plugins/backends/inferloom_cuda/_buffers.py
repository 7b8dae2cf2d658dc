"""The memory for a routine's values. It is planned per row, so the plan fits any step."""

from collections.abc import Sequence

import attrs

from inferloom_backend_kit import Lifetime, assign_offsets
from inferloom_cuda._device import NULL, Address, Device, round_up

FLOAT_BYTES = 4
ALIGNED_FLOATS = 4
"""Rows start on 16 bytes, for the kernels' vector loads."""

_CACHE_LINE = 128


@attrs.define(eq=False)
class Buffer:
    """`row_bytes` for each row of a step or, if `selected`, for each of its output rows."""

    row_bytes: int
    selected: bool
    offset_per_row: int = attrs.field(init=False, default=0)


@attrs.define(eq=False)
class Int8Buffer(Buffer):
    """A value quantized as in int8_rows.cuh."""

    is_for_experts: bool = False
    """If not, long steps leave it out, since their other products go through cuBLAS."""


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

    def int8_buffer(self) -> Int8Buffer:
        return Int8Buffer(self.width * 3 // 2, self.buffer.selected)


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

    @property
    def size(self) -> int:
        return sum(capacity for _, capacity in self._areas.values())

    def area(self, purpose: str, size: int) -> Address:
        address, capacity = self._areas.get(purpose, (NULL, 0))
        if size > capacity:
            self.moves += 1
            if self._areas.pop(purpose, None):
                self._device.free(address)
            # The margin keeps a slowly growing need, such as the page tables, from moving often.
            capacity = size + size // 4
            address = self._device.allocate(capacity, purpose)
            self._areas[purpose] = address, capacity
        return address
