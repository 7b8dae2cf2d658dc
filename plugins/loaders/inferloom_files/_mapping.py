"""Files of weights, mapped so that only the rows in use count as the process's memory."""

import contextlib
import math
import mmap
import os
import re
import stat
import threading
import weakref
from pathlib import Path

import numpy as np

from inferloom.arrays import Bytes
from inferloom.errors import ModelFileError
from inferloom.tensor import Tensor, WeightType

# A page fault also maps the page's neighbours, at most to the edges of a huge page.
_FAULT_REACH = 1 << 21


def existing_path(source: str) -> Path | None:
    """The file or folder that a source names, if there is one."""
    try:
        path = Path(source).expanduser()
        return path if source and path.exists() else None
    except (OSError, RuntimeError):  # a name that is too long, or the home of an unknown user
        return None


def part_names(name: str) -> list[str]:
    """The names of all parts, given one like `model-00002-of-00003.gguf`; else just that name."""
    part = re.fullmatch(r"(.*)-\d{5}-of-(?!00000)(\d{5})(\.\w+)", name)
    if part is None:
        return [name]
    stem, count, suffix = part.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


class MappedFile:
    """A header is read from `stream`; the file is mapped when a tensor is first read.

    It stays open for as long as one of its tensors, or an array read from one, is alive.
    """

    def __init__(self, path: Path):
        self.path = path
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise ModelFileError(f"{path} is not a regular file, so it cannot be mapped.")
            self.stream = path.open("rb")
        except OSError as cause:
            raise ModelFileError(f"Cannot read {path}: {cause.strerror}.") from None
        weakref.finalize(self, self.stream.close)
        self.size = os.fstat(self.stream.fileno()).st_size
        self._mapping: mmap.mmap | None = None
        self._lock = threading.Lock()
        self._refuse_stand_ins()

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

        return Tensor(name=name, shape=shape, type=weight_type, read=read)

    def _view(self, start: int, stop: int) -> Bytes:
        mapping = self._mapped()
        if mapping.size() < stop:  # touching those pages would kill the process
            raise ModelFileError(f"{self.path} was cut short after it was opened. Load it again.")
        view = np.frombuffer(mapping, np.uint8, stop - start, start)
        if start < stop and hasattr(mmap, "MADV_DONTNEED"):
            # Every array derived from `view` has it as its base. Dropping pages that another
            # array still uses is harmless: they come back from the page cache.
            first, last = start - start % _FAULT_REACH, stop + -stop % _FAULT_REACH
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

    def _refuse_stand_ins(self) -> None:
        start = self.stream.read(64)
        self.stream.seek(0)
        if start.startswith(b"version https://git-lfs"):
            raise ModelFileError(
                f"{self.path} is a Git LFS pointer, not the weights. "
                "Run `git lfs pull` in its repository."
            )
        if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise ModelFileError(
                f"{self.path} is a web page, not the weights. Download the file itself: "
                "on huggingface.co its address has /resolve/ in place of /blob/."
            )


def _release(mapping: mmap.mmap, start: int, stop: int) -> None:
    with contextlib.suppress(OSError):  # refused in a process that has locked its memory
        mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)
