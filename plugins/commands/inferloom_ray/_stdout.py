"""Keeps Ray's messages out of a command's results."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO

_STDOUT, _STDERR = 1, 2


@contextlib.contextmanager
def results_only() -> Iterator[None]:
    """Let only `sys.stdout.buffer`, which takes the results, reach standard output.

    The rest goes to standard error. Ray prints from its own threads and from the caller's, and its
    native code and its child processes write to the file descriptor.
    """
    sys.stdout.flush()
    with os.fdopen(os.dup(_STDOUT), "wb") as results, contextlib.redirect_stdout(_Split(results)):
        try:
            os.dup2(_STDERR, _STDOUT)
            yield
        finally:
            os.dup2(results.fileno(), _STDOUT)


class _Split(io.TextIOBase):
    encoding = "utf-8"  # without one, click would write text to `buffer`

    def __init__(self, results: BinaryIO):
        self.buffer = results

    @property
    def closed(self) -> bool:
        """Ray's colorama keeps this stream, and comes back to it at exit."""
        return self.buffer.closed

    def write(self, text: str) -> int:
        return sys.stderr.write(text)

    def isatty(self) -> bool:
        return self.buffer.isatty()

    def fileno(self) -> int:
        return self.buffer.fileno()
