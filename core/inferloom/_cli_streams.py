"""The standard streams: a failed write is an error on stdout, and is ignored on stderr."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


@contextlib.contextmanager
def guarded_streams() -> Iterator[None]:
    if sys.stderr is None:
        # This also takes the free descriptor, which a file of results would get otherwise.
        sys.stderr = open(os.devnull, "w", encoding="utf-8")  # noqa: PTH123, SIM115
    stdout, stderr = sys.stdout, sys.stderr
    if isinstance(getattr(stdout, "buffer", None), io.FileIO):
        # An unbuffered text stream loses the rest of a short write, where a buffer retries.
        file = io.FileIO(stdout.fileno(), "w", closefd=False)
        sys.stdout = _text_stream(io.BufferedWriter(file), stdout)
    if buffer := getattr(stderr, "buffer", None):
        sys.stderr = _text_stream(_Messages(getattr(buffer, "raw", buffer)), stderr)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = stdout, stderr


def _text_stream(binary: Any, like: TextIO) -> TextIO:
    return io.TextIOWrapper(binary, like.encoding, like.errors, line_buffering=True)


class _Messages(io.RawIOBase):
    """Drops what cannot be written, as when the reader has left."""

    def __init__(self, file: Any):
        self._file = file

    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            self._file.write(data)
        return len(data)

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return bool(self._file.isatty())

    def fileno(self) -> int:
        return int(self._file.fileno())
