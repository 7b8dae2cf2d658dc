"""The cache's pages of one kind."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from inferloom.arrays import Bytes
from inferloom.backend import PageKind, Pages
from inferloom.errors import BackendError, InvalidInput
from inferloom_cpu import _native
from inferloom_cpu._handle import MachineHandle
from inferloom_cpu._limits import private_room
from inferloom_cpu._messages import OUT_OF_MEMORY, gigabytes

# Asking the system for its free memory is slow, so a pool may grow this much between two asks.
_UNCHECKED_BYTES = 16 << 20


class CpuPages(Pages):
    def __init__(self, machine: MachineHandle, kind: PageKind):
        self._machine = machine
        self._kind: int = getattr(_native, kind.upper())
        self._page_bytes = _native.page_bytes(machine.get(), self._kind)
        self._reserved_bytes = self._allowed_bytes = 0

    def reserve(self, count: int) -> None:
        size = count * self._page_bytes
        failure = f"There is no memory for {gigabytes(size)} of cache"
        if size > self._allowed_bytes:
            # Linux grants more memory than it has, and kills the process once that is used.
            room = private_room()
            if size > self._reserved_bytes + room.size:
                left = f"{room.bound} leaves {gigabytes(room.size)}"
                raise BackendError(f"{failure}: {left}. {OUT_OF_MEMORY}")
            self._allowed_bytes = int(
                min(size + _UNCHECKED_BYTES, self._reserved_bytes + room.size)
            )
        try:
            _native.reserve_pages(self._machine.get(), self._kind, count)
        except MemoryError:
            raise BackendError(f"{failure}. {OUT_OF_MEMORY}") from None
        self._reserved_bytes = max(self._reserved_bytes, size)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        with _as_invalid_input():
            for source, destination in pairs:
                _native.copy_page(self._machine.get(), self._kind, source, destination)

    def read(self, page: int) -> Bytes:
        content = np.empty(self._page_bytes, np.uint8)
        with _as_invalid_input():
            _native.read_page(self._machine.get(), self._kind, page, content)
        return content

    def write(self, page: int, content: Bytes) -> None:
        with _as_invalid_input():
            _native.write_page(self._machine.get(), self._kind, page, np.ascontiguousarray(content))


@contextlib.contextmanager
def _as_invalid_input() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidInput(str(error)) from None
