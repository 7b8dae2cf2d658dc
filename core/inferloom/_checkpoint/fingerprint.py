"""Tells whether tensors hold the same bytes as on an earlier run, if possible without reading."""

import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import attrs
import numpy as np

from inferloom.tensor import Tensor, TracedRead

_COARSEST_TIMESTAMP_SECONDS = 2  # FAT's
_STARTED = time.time()


@attrs.frozen(order=True)
class SourceFile:
    """A file as it was when it was opened."""

    path: str
    stamp: str
    """Changes whenever the file is written or replaced."""

    @classmethod
    def opened(cls, path: Path, status: os.stat_result) -> "SourceFile":
        # Where times are whole seconds, a file that is this new could change and keep its stamp.
        is_coarse = status.st_mtime_ns % 1_000_000_000 == 0
        is_new = abs(time.time() - status.st_mtime) <= _COARSEST_TIMESTAMP_SECONDS
        return cls(str(path.absolute()), "" if is_coarse and is_new else _stamp(status))

    def is_unchanged(self) -> bool:
        try:
            return _stamp(Path(self.path).stat()) == self.stamp
        except (OSError, ValueError):
            return False


def source_files(tensors: Iterable[Tensor]) -> tuple[SourceFile, ...]:
    """The files that the tensors are traced to. It reads nothing."""
    found: set[SourceFile] = set()
    for tensor in tensors:
        inputs = tensor.read.inputs if isinstance(tensor.read, TracedRead) else ()
        found.update(each for each in inputs if isinstance(each, SourceFile))
        found.update(source_files(each for each in inputs if isinstance(each, Tensor)))
    return tuple(sorted(found))


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """A digest that differs if the tensors' bytes do, for as long as their files are unchanged."""
    digest, code_digests = hashlib.sha256(), functools.cache(code_digest)
    for tensor in tensors:
        digest.update(_describe(tensor, code_digests).encode())
        if isinstance(tensor.read, TracedRead) and Tensor in map(type, tensor.read.inputs):
            # A view may call code in other files, such as a quantizer. A sample shows its changes.
            digest.update(np.ascontiguousarray(tensor.read(0, 1)).data)
    return digest.hexdigest()


def _stamp(status: os.stat_result) -> str:
    # Copying tools restore the modification time, but cannot set the change time.
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"


def _describe(value: object, code_digests: Callable[[str], str | None]) -> str:
    match value:
        case Tensor():
            rows = _describe_rows(value, code_digests)
            return f"{value.type.name} {list(map(int, value.shape))} {rows}"
        case SourceFile():
            return value.stamp
        case np.ndarray():
            return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
        case _:
            return ascii(value)


def _describe_rows(tensor: Tensor, code_digests: Callable[[str], str | None]) -> str:
    if isinstance(read := tensor.read, TracedRead):
        code = getattr(read.read, "__code__", None)
        if code and (source := code_digests(code.co_filename)):
            inputs = ", ".join(_describe(each, code_digests) for each in read.inputs)
            return f"{source}:{code.co_firstlineno}({inputs})"
    digest = hashlib.sha256()
    for start, stop in tensor.row_ranges():
        digest.update(np.ascontiguousarray(tensor.read(start, stop)).data)
    return digest.hexdigest()


def code_digest(filename: str) -> str | None:
    """None for a file that was edited while this process ran, and so may not be what runs."""
    path = Path(filename)
    try:
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        return digest if path.stat().st_ctime < _STARTED else None
    except OSError:
        return None
