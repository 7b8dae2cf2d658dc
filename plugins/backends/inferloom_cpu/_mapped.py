"""Maps a model's packed weights from a copy on disk, and tells the system how they are read."""

import contextlib
import functools
import hashlib
import logging
import mmap
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from inferloom.errors import ModelTooLarge
from inferloom.loader import fingerprint, source_files
from inferloom.tensor import Tensor
from inferloom_cpu import _native, _weights
from inferloom_cpu._copy_file import HUGE_PAGE_BYTES, VERSION
from inferloom_cpu._copy_folder import Contents, open_copy, temporary_copy
from inferloom_cpu._messages import gigabytes

_MADV_POPULATE_READ = 22  # since Linux 5.14; Python has no name for it
_POPULATE_BYTES = 32 * HUGE_PAGE_BYTES  # at a time, so that Ctrl-C and other threads get a turn

_IMPORTED = time.time()

_log = logging.getLogger("inferloom.cpu")


def map_weights(
    matrices: Sequence[Tensor], instruction_set: str, threads: int, *, is_cold: bool
) -> mmap.mmap:
    """Unless they are cold, which is to say too large for memory, they are all read in."""
    offsets = _weights.offsets(matrices, instruction_set)
    pieces = functools.partial(_weights.packed_pieces, matrices, instruction_set, threads)
    contents = Contents(size=offsets[-1], pieces=pieces)
    with _open(matrices, instruction_set, contents) as stream:
        try:
            mapping = mmap.mmap(stream.fileno(), contents.size, access=mmap.ACCESS_READ)
        except OSError as cause:
            raise ModelTooLarge(
                f"Cannot map {gigabytes(contents.size)} of weights: {cause.strerror}. "
                "Is there a limit on address space (ulimit -v)?"
            ) from None
    _advise(mapping, matrices, offsets, is_cold=is_cold)
    return mapping


def _open(matrices: Sequence[Tensor], instruction_set: str, contents: Contents) -> BinaryIO:
    sources, code = source_files(matrices), _packing_code()
    if not (sources and code) or not all(source.is_unchanged() for source in sources):
        _log.warning(
            "These weights cannot be tied to unchanged files, so their packed copy is temporary: "
            "every start writes its own, and no other process shares it."
        )
        return temporary_copy(contents)
    # A copy replaces the one of the same name, so the name has only what may exist side by side.
    paths = sorted(os.path.realpath(source.path) for source in sources)
    variant = _digest(paths, [(matrix.type.name, matrix.nbytes) for matrix in matrices])
    stem = re.sub(r"[^\w.-]|^\.", "_", Path(sources[0].path).stem, flags=re.ASCII)[:80]
    name = f"{stem}-{instruction_set}-{variant[:12]}"
    key = _digest(VERSION, instruction_set, code, fingerprint(matrices))
    return open_copy(name, key, sources, contents)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _packing_code() -> list[str] | None:
    """Any change to the code that packs may change the layout, and nobody has to declare it.

    None after an upgrade under a running process, whose code is no longer that in the files.
    """
    files = [Path(module.__file__ or "") for module in (_native, _weights)]
    with contextlib.suppress(OSError):
        digests = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
        if all(file.stat().st_ctime < _IMPORTED for file in files):
            return digests
    return None


def _advise(
    mapping: mmap.mmap, matrices: Sequence[Tensor], offsets: Sequence[int], *, is_cold: bool
) -> None:
    def advise(advice: int, start: int, stop: int) -> None:
        start -= start % mmap.PAGESIZE
        with contextlib.suppress(OSError):  # an older kernel, or one without huge pages
            mapping.madvise(advice, start, stop - start)

    if sys.platform != "linux":
        return
    if not is_cold:
        advise(mmap.MADV_HUGEPAGE, 0, len(mapping))
        for start in range(0, len(mapping), _POPULATE_BYTES):
            advise(_MADV_POPULATE_READ, start, start + _POPULATE_BYTES)
        return
    # A fault under MADV_HUGEPAGE reads 4 MiB, which for a cold expert is mostly its neighbours.
    for matrix, start, stop in zip(matrices, offsets, offsets[1:], strict=False):
        if len(matrix.shape) < 3:
            advise(mmap.MADV_HUGEPAGE, start, stop)
