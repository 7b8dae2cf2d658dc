"""Files of weights, mapped so that only the rows in use count as the process's memory."""

import contextlib
import math
import mmap
import os
import stat
import threading
import weakref
from pathlib import Path
from typing import BinaryIO

import numpy as np

from inferloom.arrays import Bytes
from inferloom.errors import ModelFileError
from inferloom.loader import SourceFile
from inferloom.tensor import Tensor, TracedRead, WeightType
from inferloom_files._placeholders import refuse_placeholder

# A page fault may map the whole huge page around it, so pages are released in such units.
_HUGE_PAGE_BYTES = 1 << 21


class MappedFile:
    """Read the header from `stream`. The first read of a tensor maps the file and closes that.

    The mapping lasts for as long as one of its tensors, or an array read from one, is alive.
    """

    path: Path
    size: int
    stream: BinaryIO

    def __init__(self, path: Path):
        self.path = path
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise ModelFileError(f"{path} is not a regular file, so it cannot be mapped.")
            self.stream = path.open("rb")
        except OSError as cause:
            raise ModelFileError(f"Cannot read {path}: {cause.strerror}.") from None
        weakref.finalize(self, self.stream.close)
        status = os.fstat(self.stream.fileno())
        self.size = status.st_size
        self._source = SourceFile.opened(path, status)
        self._mapping: mmap.mmap | None = None
        self._lock = threading.Lock()
        refuse_placeholder(path, self.stream.read(64).decode("latin-1"), ModelFileError)
        self.stream.seek(0)

    def require(self, size: int, what: str) -> None:
        """Fail unless the file has the `size` bytes that it takes to hold `what`."""
        if size > self.size:
            raise ModelFileError(
                f"{self.path} is incomplete: it has {self.size:,} bytes, but needs at least "
                f"{size:,} to hold {what}. Download or copy it again."
            )

    def tensor(
        self, name: str, shape: tuple[int, ...], weight_type: WeightType, offset: int
    ) -> Tensor:
        """View the tensor that is stored at a byte offset."""
        row_count, row_bytes = math.prod(shape[:-1]), weight_type.row_bytes(shape[-1])
        self.require(offset + row_count * row_bytes, f"the tensor {name!r:.80}")

        def read(start: int, stop: int) -> Bytes:
            if not 0 <= start <= stop <= row_count:
                raise IndexError(f"{name} has {row_count} rows, not rows {start} to {stop}")
            rows = self._view(offset + start * row_bytes, offset + stop * row_bytes)
            return rows.reshape(stop - start, row_bytes)

        traced = TracedRead(read, (self._source, offset))
        return Tensor(name=name, shape=shape, type=weight_type, read=traced)

    def _view(self, start: int, stop: int) -> Bytes:
        mapping = self._mapped()
        if mapping.size() < stop:  # touching those pages would kill the process
            raise ModelFileError(f"{self.path} was cut short after it was opened. Load it again.")
        view = np.frombuffer(mapping, np.uint8, stop - start, start)
        if start < stop and hasattr(mmap, "MADV_DONTNEED"):
            # Every array derived from `view` has it as its base. Dropping pages that another
            # array still uses is harmless: they come back from the page cache.
            first = start - start % _HUGE_PAGE_BYTES
            last = stop + -stop % _HUGE_PAGE_BYTES
            release = weakref.finalize(view, _release, mapping, first, last)
            release.atexit = False
        return view

    def _mapped(self) -> mmap.mmap:
        with self._lock:
            if self._mapping is None:
                try:
                    self._mapping = mmap.mmap(self.stream.fileno(), 0, access=mmap.ACCESS_READ)
                except (OSError, ValueError) as cause:
                    raise ModelFileError(
                        f"Cannot map the {self.size:,} bytes of {self.path}: {cause}."
                    ) from None
                self.stream.close()  # the mapping has a descriptor of its own
            return self._mapping


def _release(mapping: mmap.mmap, start: int, stop: int) -> None:
    with contextlib.suppress(OSError):  # refused in a process that has locked its memory
        mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)
